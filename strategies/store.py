"""Models on disk: one file per round, one fixed-size row per model. The same file is the checkpoint."""

import mmap
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from .array_file import ArrayFile, DamagedStoreError
from .arrays import Layout, Model, raw_bytes
from .mixing import BlockReader

_ALIGNMENT = 64


class ModelFile:
    """Rows of raw arrays. Reading maps the file, so processes share one copy in the page cache."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path = path
        self.layout = layout
        padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in layout.sizes]
        self._offsets = [sum(padded[:index]) for index in range(len(padded))]
        self._row_bytes = max(sum(padded), _ALIGNMENT)

    def write(self, row: int, model: Model) -> None:
        start, model = row * self._row_bytes, self.layout.conform(model)
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            for (name, _, _), offset in zip(self.layout.entries, self._offsets, strict=True):
                file.seek(start + offset)
                file.write(raw_bytes(model[name]).data)
            if file.seek(0, os.SEEK_END) < start + self._row_bytes:
                file.truncate(start + self._row_bytes)

    def read(self, row: int) -> Model:
        """Read-only views; the mapping ends with the last of them."""
        start = row * self._row_bytes
        lead = start % mmap.ALLOCATIONGRANULARITY
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        with open(self.path, "rb") as file:
            pages = mmap.mmap(file.fileno(), lead + self._row_bytes, flags, mmap.PROT_READ, offset=start - lead)
        return {
            name: np.ndarray(shape, dtype, pages, lead + offset)
            for (name, dtype, shape), offset in zip(self.layout.entries, self._offsets, strict=True)
        }

    @contextmanager
    def block_reader(self) -> Iterator[BlockReader]:
        """For a single pass over many rows, where mapping their pages can cost three times as much as copying them."""
        offsets = {name: offset for (name, _, _), offset in zip(self.layout.entries, self._offsets, strict=True)}

        def read(row: int, name: str, start: int, block: np.ndarray) -> None:
            position = row * self._row_bytes + offsets[name] + start * block.itemsize
            if os.preadv(file.fileno(), [block.data], position) != block.nbytes:
                raise DamagedStoreError(f"{self.path} ends within model {row}")

        with open(self.path, "rb", buffering=0) as file:
            yield read


class Generation(ModelFile):
    """The models that one round left, with a checksum of each."""

    def __init__(self, path: Path, layout: Layout) -> None:
        super().__init__(path, layout)
        self.checksums: dict[int, str] = {}

    def write(self, row: int, model: Model) -> None:
        super().write(row, model)
        self.checksums[row] = self.checksum(model)

    def checksum(self, model: Model) -> str:
        digest = xxhash.xxh3_64()
        for array in self.layout.conform(model).values():
            digest.update(raw_bytes(array).data)
        return digest.hexdigest()


class ModelStore:
    """The current generation, the one being written, and the last checkpoint's. All others are deleted."""

    current: Generation

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder and folder.resolve()
        self.files: dict[str, ArrayFile] = {}
        """What belongs to the current generation beside its models."""
        self._pinned: set[Path] = set()
        self._unfinished: Path | None = None

    @property
    def folder(self) -> Path:
        """A temporary one is made on first use, so that a killed process that never used its store leaves nothing."""
        if self._folder is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="fedflower-store-")
            self._folder = Path(self._temporary.name).resolve()
        return self._folder

    def open_generation(self, server_round: int, layout: Layout) -> Generation:
        # A fresh name, so that a repeated round never writes into a file that a checkpoint or a worker holds.
        self.folder.mkdir(parents=True, exist_ok=True)
        self._unfinished = self.folder / f"round-{server_round}-{uuid.uuid4().hex[:8]}.bin"
        return Generation(self._unfinished, layout)

    def open_file(self) -> ArrayFile:
        """It lasts while it stands in `files`."""
        return ArrayFile(self.folder / f"arrays-{uuid.uuid4().hex[:8]}.bin")

    def advance(self, generation: Generation) -> None:
        self.current, self._unfinished = generation, None
        self.prune()

    def flush(self) -> dict[str, Any]:
        """Make the current generation durable, and describe it for `restore`."""
        for path in self._current_paths():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
        checksums = [self.current.checksums[row] for row in range(len(self.current.checksums))]
        models = {"file": self.current.path.name, "layout": self.current.layout.to_json(), "checksums": checksums}
        return {**models, "files": {name: [file.path.name, dict(file.index)] for name, file in self.files.items()}}

    def pin(self) -> None:
        """Call once the description from `flush` is safely stored: it releases the checkpoint before."""
        self._pinned = self._current_paths()
        self.prune()

    def restore(self, description: dict[str, Any]) -> None:
        """Verify a flushed generation and make it current. No file is changed."""
        generation = Generation(self.folder / Path(description["file"]).name, Layout.from_json(description["layout"]))
        generation.checksums = dict(enumerate(description["checksums"]))
        for row, expected in generation.checksums.items():
            try:
                intact = generation.checksum(generation.read(row)) == expected
            except (OSError, ValueError) as error:
                raise DamagedStoreError(f"{generation.path} cannot be read: {error}") from None
            if not intact:
                raise DamagedStoreError(f"{generation.path}: model {row} differs from what was written")
        files = description.get("files", {})
        self.files = {name: ArrayFile(self.folder / Path(file).name, index) for name, (file, index) in files.items()}
        for file in self.files.values():
            for key in file.index:
                file.get(key)
        self.current = generation
        self._pinned = self._current_paths()

    def discard_unfinished(self) -> None:
        """Free the space of a round that broke off. Whatever a checkpoint could name stays."""
        if self._unfinished:
            self._unfinished.unlink(missing_ok=True)
        for file in self.folder.glob("reply-*.bin"):
            file.unlink(missing_ok=True)

    def prune(self) -> None:
        """Delete all but the current and the pinned generation, half-written ones and stray replies too."""
        needed = self._current_paths() | self._pinned
        for kind in ("round", "reply", "spool", "arrays"):
            for file in set(self.folder.glob(f"{kind}-*.bin")) - needed:
                file.unlink(missing_ok=True)

    def _current_paths(self) -> set[Path]:
        return {self.current.path, *(file.path for file in self.files.values())}
