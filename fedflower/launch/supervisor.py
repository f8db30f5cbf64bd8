"""Run a command until standard input closes, then end all that it started and delete its scratch folder.

The pipe closes however the parent ends, SIGKILL included, so nothing is ever left behind.
Usage: python supervisor.py SCRATCH_FOLDER COMMAND...
"""

import ctypes
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def supervise(scratch: str, command: list[str]) -> None:
    if sys.platform == "linux":  # orphans then become our children, wherever Ray has put them
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        subprocess.Popen(command, stdin=subprocess.DEVNULL)
        sys.stdin.read()
    finally:
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(descendants, timeout=1)
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    supervise(sys.argv[1], sys.argv[2:])
