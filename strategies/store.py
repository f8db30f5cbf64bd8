"""The models of each round, on disk. The same files are the checkpoint."""

import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from .array_file import ArrayFile, DamagedStoreError
from .arrays import Layout, Model, raw_bytes
from .model_file import LinkedModelFile, ModelFile

__all__ = ["DamagedStoreError", "Generation", "ModelFile", "ModelStore", "sync"]


class Generation(LinkedModelFile):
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
        self._held: set[Path] = set()
        self._defers_syncing = False
        self._unfinished: Generation | None = None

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
        self._unfinished = Generation(self.folder / f"round-{server_round}-{uuid.uuid4().hex[:8]}.bin", layout)
        return self._unfinished

    def open_file(self) -> ArrayFile:
        """It lasts while it stands in `files`."""
        return ArrayFile(self.folder / f"arrays-{uuid.uuid4().hex[:8]}.bin")

    def advance(self, generation: Generation) -> None:
        self.current, self._unfinished = generation, None
        self.prune()

    def flush(self) -> dict[str, Any]:
        """Make the current generation durable, and describe it for `restore`."""
        if not self._defers_syncing:
            sync(self._current_paths())
        checksums = [self.current.checksums[row] for row in range(len(self.current.checksums))]
        models = {"file": self.current.path.name, "layout": self.current.layout.to_json(), "checksums": checksums}
        return {**models, "files": {name: [file.path.name, dict(file.index)] for name, file in self.files.items()}}

    @contextmanager
    def flushing_later(self) -> Iterator[set[Path]]:
        """Within this, `flush` only describes. Afterwards the set holds the files to `sync`, which stay until `pin`."""
        files: set[Path] = set()
        self._defers_syncing = True
        try:
            yield files
        finally:
            self._defers_syncing = False
        self._held = self._current_paths()
        files |= self._held

    def pin(self) -> None:
        """Call once the description from `flush` is safely stored: it releases the checkpoint before."""
        self._pinned, self._held = self._held or self._current_paths(), set()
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
            self._unfinished.delete()
        for file in self.folder.glob("reply-*.bin"):
            file.unlink(missing_ok=True)

    def prune(self) -> None:
        """Delete all but the current and the pinned generation, half-written ones and stray replies too."""
        needed = self._current_paths() | self._pinned | self._held
        for kind in ("round", "reply", "spool", "arrays"):
            for file in set(self.folder.glob(f"{kind}-*.bin")) - needed:
                file.unlink(missing_ok=True)

    def _current_paths(self) -> set[Path]:
        return {self.current.path, *self.current.own_paths, *(file.path for file in self.files.values())}


def sync(files: Iterable[Path]) -> None:
    for path in files:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
