"""Run a command until standard input closes, then end all that it started and delete its scratch folder.

The pipe closes however the parent ends, SIGKILL included, so nothing is ever left behind.
Usage: python supervisor.py SCRATCH_FOLDER COMMAND...
"""

import ctypes
import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
ENDED = "The supervised process has ended"


def supervise(scratch: str, command: list[str]) -> None:
    if sys.platform == "linux":  # orphans then become our children, wherever Ray has put them
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        threading.Thread(target=_announce_the_end, args=[child], daemon=True).start()
        sys.stdin.read()
    finally:
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(descendants, timeout=1)
        shutil.rmtree(scratch, ignore_errors=True)


def _announce_the_end(child: "subprocess.Popen[bytes]") -> None:
    """Whoever reads the output sees no end of it, since we and the child's children hold it open."""
    with suppress(OSError):
        os.write(1, f"\n{ENDED}, with the status {child.wait()}.\n".encode())


if __name__ == "__main__":
    supervise(sys.argv[1], sys.argv[2:])
