"""The models of each round, on disk. The same files are the checkpoint."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import xxhash
from flwr.app import ConfigRecord

from ..arrays import Layout, Model, raw_bytes
from ..mixing import BlockReader
from .array_file import ArrayFile, DamagedStoreError
from .base import Store
from .model_file import LinkedModelFile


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


class FileStore(Store):
    """Keeps the current generation, the one being written, and the last checkpoint's. All others are deleted."""

    _current: Generation

    def __init__(self, folder: Path | None = None) -> None:
        super().__init__(folder)
        self._pinned: set[Path] = set()
        self._held: set[Path] = set()
        self._defers_syncing = False
        self._unfinished: Generation | None = None
        self._catch_up: Callable[[ConfigRecord], None] | None = None

    def fall_behind(self, catch_up: Callable[[ConfigRecord], None]) -> None:
        """The clients have newer models elsewhere. When any is needed, `catch_up` must `write` them all.

        It gets the `reference` of the old generation, beside which workers put their files.
        """
        self._catch_up = catch_up

    @property
    def current(self) -> Generation:
        if catch_up := self._catch_up:
            catch_up(_reference(self._current))
            self.advance()
        return self._current

    @property
    def generation(self) -> str:
        return self.current.path.name

    @property
    def is_shared(self) -> bool:
        return not self._catch_up and len(self._current.checksums) == 1

    def read(self, client: int = 0) -> Model:
        return self.current.read(0 if self.is_shared else client)

    def block_reader(self) -> AbstractContextManager[BlockReader]:
        return self.current.block_reader()

    def write(self, client: int, model: Model) -> None:
        if self._unfinished is None:
            # A fresh name, so that a repeated round never writes into a file that a checkpoint or a worker holds.
            self.folder.mkdir(parents=True, exist_ok=True)
            name = f"round-{self.server_round}-{uuid.uuid4().hex[:8]}.bin"
            self._unfinished = Generation(self.folder / name, self.layout)
        self._unfinished.write(client, model)

    def advance(self, clients: int = 0) -> None:
        if self._unfinished is None:
            return
        for client in set(range(clients)) - self._unfinished.checksums.keys():
            self.write(client, self.read(client))
        self._current, self._unfinished, self._catch_up = self._unfinished, None, None
        self.prune()

    def reference(self) -> ConfigRecord:
        return _reference(self.current)

    def flush(self) -> dict[str, Any]:
        checksums = [self.current.checksums[row] for row in range(len(self.current.checksums))]
        if not self._defers_syncing:
            sync(self._current_paths())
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
        self._current, self.layout = generation, generation.layout
        self._pinned = self._current_paths()

    def discard_unfinished(self) -> None:
        if self._unfinished:
            self._unfinished.delete()
        self._unfinished = None
        for file in self.folder.glob("reply-*.bin"):
            file.unlink(missing_ok=True)

    def prune(self) -> None:
        """Delete all but the current and the pinned generation, half-written ones and stray replies too."""
        needed = self._current_paths() | self._pinned | self._held
        for kind in ("round", "reply", "spool", "arrays"):
            for file in set(self.folder.glob(f"{kind}-*.bin")) - needed:
                file.unlink(missing_ok=True)

    def _current_paths(self) -> set[Path]:
        return {self._current.path, *self._current.own_paths, *(file.path for file in self.files.values())}


def _reference(generation: Generation) -> ConfigRecord:
    return ConfigRecord({"path": str(generation.path), "layout": generation.layout.to_json()})


def sync(files: Iterable[Path]) -> None:
    for path in files:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
