"""Lists a local source's files, and notices when they change."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from fedflower.base.errors import InputError
from fedflower.data.source import MAX_IMAGES, refuse_above

# Formats that cannot be decoded are here too, so that such photos are reported and not silently left out.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".nef", ".arw"}
)
_LITTER = frozenset(
    {"__macosx", "__pycache__", "$recycle.bin", "system volume information", "lost+found", "@eadir", "#recycle"}
)

Parts = tuple[str, ...]


@dataclass
class Listing:
    """Visible files and folders, as sorted paths below `root`."""

    root: Path
    files: list[Parts] = field(default_factory=list)
    folders: list[Parts] = field(default_factory=list)

    def ending_in(self, suffixes: Iterable[str]) -> list[Parts]:
        endings = tuple(suffixes)
        return [parts for parts in self.files if parts[-1].lower().endswith(endings)]


def list_folder(root: Path) -> Listing:
    listing = Listing(root)

    def visit(parts: Parts, ancestors: frozenset[str]) -> None:
        folder = os.path.realpath(os.path.join(root, *parts))
        if folder in ancestors:  # a link that leads back up
            return
        listing.folders.append(parts)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away.") from None
        for entry in entries:
            if entry.name.startswith((".", "~$")) or entry.name.lower() in _LITTER:
                continue
            if os.path.isdir(entry):
                visit((*parts, entry.name), ancestors | {folder})
            else:
                listing.files.append((*parts, entry.name))
        refuse_above(MAX_IMAGES, len(listing.files), "files")

    visit((), frozenset())
    return listing


def stamp_of(paths: Iterable[str | Path], *extra: object) -> str:
    """Changes when a file is added, removed, renamed or written. The change time catches copies that keep dates."""
    digest = hashlib.sha256(ascii(extra).encode())
    for path in paths:
        try:
            status = os.stat(path)
            state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        except (OSError, ValueError):
            state = "missing"
        digest.update(ascii((str(path), state)).encode())
    return digest.hexdigest()
