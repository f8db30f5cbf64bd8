"""The process that keeps PyTorch, the model and the data loaded between a device's messages."""

import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from flwr.app import RecordDict

from fedflower.client import wire
from fedflower.client.answers import answer
from fedflower.client.approved_code import load_only
from fedflower.client.causes import cause_of


def main() -> None:
    """Started by `WarmTrainer`, which passes a socket that is already listening."""
    start = json.loads(sys.argv[1])
    files = [Path(name) for name in start["files"]]
    threading.Thread(target=_leave_with, args=(start["supervisor"], files), daemon=True).start()
    if approved := start["approved"]:
        load_only(approved["pins"], Path(approved["copies"]))
    listener = socket.socket(fileno=start["listener"])
    listener.set_inheritable(False)
    listener.settimeout(start["idle-seconds"])
    with suppress(OSError):  # it has idled, or its ClientApp has gone
        while _serve(listener.accept()[0]):
            pass
    _leave(files)


def _serve(connection: socket.socket) -> bool:
    """Answer one message. Returns whether to stay: after a failure, only a new process is sure to be sound."""
    with connection:
        wire.send(connection, {"ready": True})
        header, content = wire.receive(connection)
        try:
            reply, error = answer(header["kind"], content, header["node-config"], stays_warm=True), ""
        except Exception as raised:
            reply, error = RecordDict(), cause_of(raised)
        del content
        sys.stdout.flush()
        wire.send(connection, {"error": error}, reply)
    return not error and not any(key.startswith("failure") for key in reply)


def _leave_with(supervisor: int, files: list[Path]) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(supervisor)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    _leave(files)


def _leave(files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
    os._exit(0)  # unloading PyTorch takes a second, and a plug-in's thread could keep us here
