"""The cache of decoded data sets: a folder each, with raw arrays and a manifest that vouches for them.

It holds the images themselves, so only its owner can read it.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from fedflower.base import owner_only
from fedflower.base.errors import InputError
from fedflower.base.text import counted
from fedflower.data.dataset import Dataset, Reading, Split, fingerprint_of

FORMAT_VERSION = 5  # raise it when any source is read in another way
MANIFEST = "manifest.json"
ARRAY_TYPES = {"labels": "<i8", "owners": "<i8", "pictures": "<u8", "groups": "<u8", "rows": "<i8"}
# Stored runs must find their fingerprint again, so files that came later do not count.
_FINGERPRINTED = ("train.images", "train.labels", "train.owners", "test.images", "test.labels")
_SPARE_BYTES = 64 * 2**20
_ENTRY_NAME = re.compile(r".+-[0-9a-f]{16}(-[0-9a-f]{6})?(\.lock|\.partial)?")


@dataclass(frozen=True)
class EntryFacts:
    """What a cache entry knows besides its arrays."""

    classes: list[str]
    owner_names: list[str]
    image_size: int
    mean: list[float]
    std: list[float]
    unreadable: list[str]
    passed_over: list[str]
    notes: list[str]
    pixel_range: str
    reading: dict[str, Any]


@dataclass(frozen=True)
class Entry:
    dataset: Dataset
    unreadable: list[str]


def cache_folder() -> Path:
    if chosen := os.environ.get("FEDFLOWER_CACHE"):
        return Path(chosen).expanduser()
    return user_cache_path("fedflower")


def open_entry(folder: Path, stamp: str) -> Entry | None:
    """The entry, or None when it is missing, damaged, or made from another state of its source."""
    _close_entries(folder.parent)
    return _open(folder, stamp)


def folder_of(dataset: Dataset) -> Path:
    images = getattr(dataset.train.images, "plain", dataset.train.images)  # under `feature-skew`, it wraps the file
    assert isinstance(images, np.memmap)
    return Path(str(images.filename)).parent


def image_names(dataset: Dataset, split: str) -> list[str]:
    """What a message would call each image of `train` or `test`: its file, or its row."""
    return list(json.loads((folder_of(dataset) / f"{split}.names").read_bytes()))


def keep(dataset: Dataset, folder: Path, kept_before: Iterable[Path] = ()) -> None:
    """Puts its entry where a change of the source cannot replace it.

    That takes no room on the cache's own disk, or where the same entry was `kept_before`.
    """
    source = folder_of(dataset)
    manifest = (source / MANIFEST).read_bytes()
    same = (each for each in kept_before if _open(each) and (each / MANIFEST).read_bytes() == manifest)
    with staging(folder) as partial:
        for file in next(same, source).iterdir():
            try:
                os.link(file, partial / file.name)
            except OSError:
                shutil.copy2(file, partial / file.name)
        if not (entry := _open(partial)) or entry.dataset.fingerprint != dataset.fingerprint:
            raise InputError("The images changed while they were read. Try again.")
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)


def open_kept(folder: Path) -> Dataset | None:
    """Whatever has become of its source. None when it is missing or damaged."""
    return entry.dataset if (entry := _open(folder)) else None


def _close_entries(parent: Path) -> None:
    """Earlier releases left them to the umask. FEDFLOWER_CACHE may name a place that holds other things too."""
    with suppress(OSError):
        paths = list(parent.iterdir())
        ours = [path for path in paths if _ENTRY_NAME.fullmatch(path.name)]
        for path in ours:
            if path.stat().st_mode & 0o077:
                owner_only.close_all(path)
        if len(ours) == len(paths):
            owner_only.close(parent)


def _open(folder: Path, stamp: str | None = None) -> Entry | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_stale = stamp is not None and manifest["stamp"] != stamp
        if is_stale or manifest["checksum"] != fingerprint_of(manifest["contents"], manifest["files"]):
            return None
        contents, files = EntryFacts(**manifest["contents"]), manifest["files"]
        dataset = _map_dataset(folder, contents, {name: record["sha256"] for name, record in files.items()})
        # Checked after mapping, so that an entry which is replaced meanwhile never passes.
        if all(_is_intact(folder / name, **record) for name, record in files.items()):
            return Entry(dataset, contents.unreadable)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lets one process decode while the others wait for its result."""
    from filelock import FileLock

    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"), mode=0o600).acquire()
    except OSError as error:
        raise InputError(f"Cannot write the data cache: {error}. Set FEDFLOWER_CACHE to a writable folder.") from None
    with lock:
        yield


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder for the lock's holder. Its name is fixed, so the next holder clears what a kill leaves."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(mode=0o700)
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def commit(staged: Path, folder: Path, contents: EntryFacts, stamp: str) -> None:
    """Put the staged arrays in place with one rename. Processes that map the old ones keep them."""
    files = {file.name: _record(file) for file in sorted(staged.iterdir())}
    described = asdict(contents)
    manifest = {"stamp": stamp, "contents": described, "files": files, "checksum": fingerprint_of(described, files)}
    (staged / MANIFEST).write_text(json.dumps(manifest))
    owner_only.close_all(staged)
    shutil.rmtree(folder, ignore_errors=True)
    staged.rename(folder)


def require_space(folder: Path, needed_bytes: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed_bytes + _SPARE_BYTES > free:
        raise InputError(
            f"The data cache needs {(needed_bytes + _SPARE_BYTES) / 1e9:.2f} GB in {cache_folder()}, which has "
            f"{free / 1e9:.2f} GB free. Free some space, lower image-size, or set FEDFLOWER_CACHE to a larger disk."
        )


def _record(file: Path) -> dict[str, int | str]:
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())
    status = file.stat()
    return {"size": status.st_size, "modified": status.st_mtime_ns, "sha256": _sha256(file)}


def _is_intact(file: Path, size: int, modified: int, sha256: str) -> bool:
    # Hashing at every open would cost seconds, so only a file that was touched is read again.
    status = file.stat()
    return status.st_size == size and (status.st_mtime_ns == modified or _sha256(file) == sha256)


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _map_dataset(folder: Path, contents: EntryFacts, digests: dict[str, str]) -> Dataset:
    def array(split: str, kind: str) -> Any:
        name = f"{split}.{kind}"
        return np.fromfile(folder / name, dtype=ARRAY_TYPES[kind]) if name in digests else None

    def map_split(name: str) -> Split:
        labels = array(name, "labels")
        shape = (len(labels), contents.image_size, contents.image_size, 3)
        # An empty file cannot be mapped.
        images = (
            np.memmap(folder / f"{name}.images", np.uint8, "r", shape=shape)
            if len(labels)
            else np.empty(shape, np.uint8)
        )
        return Split(images, labels, array(name, "pictures"), array(name, "groups"), array(name, "rows"))

    mean, std, reading = contents.mean, contents.std, Reading(**contents.reading)
    hashed = {name: digest for name, digest in digests.items() if name in _FINGERPRINTED}
    return Dataset(
        train=map_split("train"),
        test=map_split("test") if "test.labels" in digests else None,
        classes=tuple(contents.classes),
        mean=(mean[0], mean[1], mean[2]),
        std=(std[0], std[1], std[2]),
        image_size=contents.image_size,
        fingerprint=fingerprint_of(hashed, contents.classes),
        owners=array("train", "owners"),
        owner_names=tuple(contents.owner_names),
        skipped=(*contents.unreadable, *contents.passed_over),
        test_owners=array("test", "owners"),
        notes=(*contents.notes, *_left_out_notes(reading, contents.unreadable)),
        pixel_range=contents.pixel_range,
        reading=reading,
    )


def _left_out_notes(reading: Reading, unreadable: list[str]) -> Iterator[str]:
    if reading.left_out:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in reading.left_out.items())
        yield f"Left out {sum(reading.left_out.values()):,} of {reading.rows:,} rows: {reasons}."
    if unreadable:
        yield f"Skipped {counted(len(unreadable), 'unreadable image')}: {', '.join(unreadable[:10])}."
