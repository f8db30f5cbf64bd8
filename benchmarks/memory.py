"""Anonymous plus shared memory of all processes that this one started. Linux only."""

import re
import threading
from contextlib import suppress
from pathlib import Path

import psutil

_FIELDS = re.compile(r"^Pss_(?:Anon|Shmem):\s+(\d+) kB", re.MULTILINE)


def bytes_in_use(processes: list[psutil.Process]) -> int:
    """Proportional sizes, so that a page that several processes map counts once."""
    total = 0
    for process in processes:
        with suppress(OSError):
            total += 1024 * sum(map(int, _FIELDS.findall(Path(f"/proc/{process.pid}/smaps_rollup").read_text())))
    return total


class MemoryWatch:
    def __init__(self, seconds: float = 2.0) -> None:
        self._peak = 0
        self._seconds = seconds
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "MemoryWatch":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def peak(self) -> int:
        return self._peak

    def _watch(self) -> None:
        while not self._done.wait(self._seconds):
            self._peak = max(self._peak, bytes_in_use(psutil.Process().children(recursive=True)))
