#!/usr/bin/env python3
"""Stands before Flower's `flwr-clientapp` on a device's PATH, and starts it in less time.

Flower gives that program 30 s for its first heartbeat, but sends it only after all its imports. On a small board that
is too late, and the device loops on error 401. This file sends the first heartbeats itself, and spares the program
the imports that only the SuperNode needs. It imports nothing of fedflower, whose code must come from the run.
"""

import gc
import http.client
import os
import shutil
import sys
import threading
import types
from contextlib import closing, suppress
from itertools import pairwise

_HEARTBEAT_SECONDS = 10
_UNNEEDED = "flwr.supernode.cli.flower_supernode"  # a web server and a database layer


def main() -> None:
    send_heartbeat()
    here = os.path.dirname(os.path.abspath(sys.argv[0]))
    elsewhere = os.pathsep.join(folder for folder in os.get_exec_path() if os.path.abspath(folder) != here)
    if not (program := shutil.which("flwr-clientapp", path=elsewhere)):
        sys.exit("Flower's flwr-clientapp is not on the PATH.")
    if os.path.dirname(program) != os.path.dirname(sys.executable):
        os.execv(program, [program, *sys.argv[1:]])  # it belongs to another Python than this one

    imported = threading.Event()
    threading.Thread(target=keep_sending_heartbeats, args=(imported,), daemon=True).start()
    sys.modules[_UNNEEDED] = stand_in = types.ModuleType(_UNNEEDED)
    stand_in.__dict__["flower_supernode"] = None
    gc.disable()
    from flwr.supernode import cli

    if vars(cli).get("flower_supernode", "gone") is not None:
        sys.exit(f"{sys.argv[0]} needs {_UNNEEDED}, which is gone. Install the version of Flower that fedflower pins.")
    gc.freeze()
    gc.enable()
    imported.set()
    cli.flwr_clientapp()


def keep_sending_heartbeats(imported: threading.Event) -> None:
    while not imported.wait(_HEARTBEAT_SECONDS):
        send_heartbeat()


def send_heartbeat() -> None:
    """To the SuperNode on this machine. If that fails, Flower's own heartbeat will say why."""
    options = dict(pairwise(sys.argv))
    if "--insecure" not in sys.argv or not {"--runtime-api-address", "--token"} <= options.keys():
        return
    headers = {"content-type": "application/protobuf", "flwr-task-token": options["--token"]}
    connection = http.client.HTTPConnection(options["--runtime-api-address"], timeout=_HEARTBEAT_SECONDS)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        connection.request("POST", "/v1/runtime/send-task-heartbeat", b"", headers)
        connection.getresponse().read()


if __name__ == "__main__":
    main()
