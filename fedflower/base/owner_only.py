"""Files and folders that only their owner can read, whatever the umask."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_folder(folder: Path) -> None:
    """One that is there already is closed to others."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    close(folder)


def close(path: Path) -> None:
    """What is gone, is another user's or lies on a read-only disk stays as it is."""
    with suppress(OSError):
        status = path.stat()
        if status.st_mode & _OTHERS and status.st_uid == os.getuid():
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)


def close_all(path: Path) -> None:
    """Close the path to others, with all that lies below it, apart from what symbolic links point to."""
    close(path)
    for folder, folders, files in os.walk(path):
        for inner in (Path(folder, name) for name in folders + files):
            if not inner.is_symlink():
                close(inner)
