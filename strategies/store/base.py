"""What the loop and the strategies need of a place for models."""

import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord

from ..arrays import Layout, Model
from ..mixing import BlockReader
from .array_file import ArrayFile


class Store(ABC):
    """Holds a generation of models: one that all clients share, or one for each. A round writes the next generation."""

    layout: Layout
    server_round = 0
    """The round whose models are being written."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder and folder.resolve()
        self.files: dict[str, ArrayFile] = {}
        """What belongs to the current generation beside its models."""

    @property
    def folder(self) -> Path:
        """A temporary one is made on first use, so that a killed process that never used its store leaves nothing."""
        if self._folder is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="fedflower-store-")
            self._folder = Path(self._temporary.name).resolve()
        return self._folder

    def open_file(self) -> ArrayFile:
        """The file lasts while it stands in `files`."""
        return ArrayFile(self.folder / f"arrays-{uuid.uuid4().hex[:8]}.bin")

    def start(self, models: Iterable[Model]) -> None:
        """Replace all models by these: a single one that the clients share, or one for each client."""
        for client, model in enumerate(models):
            if not client:
                self.layout = Layout.of(model)
            self.write(client, model)
        self.advance()

    @property
    @abstractmethod
    def generation(self) -> str:
        """A name that no other generation has, under which a worker may keep these models."""

    @property
    @abstractmethod
    def is_shared(self) -> bool:
        """Whether all clients have the same model."""

    @abstractmethod
    def read(self, client: int = 0) -> Model:
        """The client's model in the current generation. Its arrays are read-only."""

    @abstractmethod
    def block_reader(self) -> AbstractContextManager[BlockReader]:
        """A reader of pieces of models. A shared model is that of client 0."""

    @abstractmethod
    def write(self, client: int, model: Model) -> None:
        """Add a model to the next generation."""

    @abstractmethod
    def advance(self, clients: int = 0) -> None:
        """Make the next generation current. Of the first `clients`, those that were not written keep their models."""

    @abstractmethod
    def discard_unfinished(self) -> None:
        """Free the space of a round that broke off. Whatever a checkpoint could name stays."""

    @abstractmethod
    def reference(self) -> ConfigRecord:
        """What a worker that can reach this store needs, to read the current generation there."""

    @abstractmethod
    def flush(self) -> dict[str, Any]:
        """Make the current generation durable, and describe it for `restore`."""

    @abstractmethod
    def restore(self, description: dict[str, Any]) -> None:
        """Verify a flushed generation and make it current, or raise DamagedStoreError. Nothing stored is changed."""
