"""Write results into a folder that the user shares, and never lose a file of theirs.

A hidden record in the folder holds the checksum of each file that fedflower wrote there. Only a file that still has
it is replaced or removed.
"""

import hashlib
import os
import sys
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path

from fedflower.base.errors import InputError
from fedflower.runs.atomic import write_bytes, write_json
from fedflower.runs.reader import read_json

RECORD_FILE = ".fedflower-written.json"
_Record = dict[str, list[str]]
"""By file name. It has two checksums while a file is being replaced, so that a crash disowns neither version."""


def write_output(file: Path, content: bytes) -> None:
    write_outputs(file.parent, {file.name: content})


def write_outputs(folder: Path, files: Mapping[str, bytes | None], signature: tuple[str, bytes] | None = None) -> None:
    """Write all of `files`, by their paths below `folder`, or refuse and write none. None removes an outdated one.

    Earlier releases kept no record. `signature` is one of the names, with text that they always wrote into that file.
    Nobody can tell whether their files have been edited, so those move to a folder `earlier`.
    """
    record = _read_record(folder)
    new = {name: hashlib.sha256(content).hexdigest() for name, content in files.items() if content is not None}
    found = {name: _checksum(folder / name) for name in files if os.path.lexists(folder / name)}
    foreign = [name for name, checksum in found.items() if checksum not in (*record.get(name, ()), new.get(name))]
    if signature and signature[0] not in record and _contains(folder / signature[0], signature[1]):
        written_at = (folder / signature[0]).stat().st_mtime
        _set_aside(folder, [name for name in foreign if name in new or (folder / name).lstat().st_mtime <= written_at])
    elif in_the_way := [name for name in foreign if name in new]:
        raise InputError(
            f"Nothing was written in {folder}, since that would replace what fedflower did not write, or what has "
            f"been changed since: {', '.join(in_the_way)}. Move or delete that, or write somewhere else."
        )

    own = {name: checksum for name, checksum in found.items() if name not in foreign}
    _update_record(folder, {name: [each[name] for each in (own, new) if name in each] for name in files})
    for name, content in files.items():
        if content is not None:
            write_bytes(folder / name, content)
        elif name in own:
            (folder / name).unlink(missing_ok=True)
    _update_record(folder, {name: [new[name]] if name in new else [] for name in files})


def _checksum(file: Path) -> str:
    """The checksum is empty for a link or a folder, since fedflower writes neither."""
    if file.is_symlink() or not file.is_file():
        return ""
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _contains(file: Path, text: bytes) -> bool:
    return file.is_file() and text in file.read_bytes()


def _set_aside(folder: Path, names: Iterable[str]) -> None:
    places = (folder / f"earlier{f'-{number}' if number else ''}" for number in count())
    place = next(place for place in places if not place.exists())
    for name in names:
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(place / name)
    if place.exists():
        print(f"What an earlier version of fedflower wrote is now in {place}", file=sys.stderr)


def _read_record(folder: Path) -> _Record:
    return read_json(folder / RECORD_FILE) if (folder / RECORD_FILE).exists() else {}


def _update_record(folder: Path, changes: _Record) -> None:
    """It is read anew, since another command may have written other files here meanwhile."""
    write_json(folder / RECORD_FILE, {name: sums for name, sums in (_read_record(folder) | changes).items() if sums})
