"""Ray's workers as forks of one process that has done their imports, which would take each of them seconds."""

import json
import os
import runpy
import signal
import socket
import sys
import threading
import traceback
from itertools import dropwhile
from pathlib import Path
from typing import NoReturn

from fedflower.launch.fork_request import SOCKET_VARIABLE


def can_fork() -> bool:
    """The libraries of macOS do not survive a fork. Nor does a GPU's driver, which any import may have started."""
    has_gpu_driver = any(os.path.exists(f"/dev/{name}") for name in ("nvidiactl", "dxg", "kfd"))
    return sys.platform == "linux" and not has_gpu_driver


def start_fork_server(address: Path) -> None:
    """Call this before the process has computed anything: OpenMP's threads do not survive a fork."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen(socket.SOMAXCONN)
        os.environ[SOCKET_VARIABLE] = str(address)
        if not os.fork():
            _serve(listener)


def _serve(listener: socket.socket) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a dead worker leaves no zombie
        while True:
            with listener.accept()[0] as request:
                if not os.fork():
                    listener.close()
                    _be_a_worker(request)
                    break
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _be_a_worker(request: socket.socket) -> None:
    import numpy as np

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for own, given in enumerate(socket.recv_fds(request, 1, 2)[1], start=1):
        os.dup2(given, own)
        os.close(given)
    with request.makefile("rb") as lines:
        wanted = json.loads(lines.readline())
    os.environ.clear()
    os.environ.update(wanted["environment"])
    np.random.seed()  # or users' code would draw the same numbers in every worker
    threading.Thread(target=_end_with, args=[request], daemon=True).start()
    sys.argv = list(dropwhile(lambda argument: argument.startswith("-"), wanted["command"]))  # Python's own flags
    runpy.run_path(sys.argv[0], run_name="__main__")


def _end_with(request: socket.socket) -> None:
    """Ray may kill the process that it started, and mean the worker."""
    try:
        request.recv(1)
    finally:
        os._exit(1)
