"""Gets the weights that never train to the nodes, apart from the model that travels in each round."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from safetensors.numpy import save

from fedflower.protocol.messages import FROZEN
from fedflower.runs.atomic import write_bytes
from fedflower.runs.checkpoint import checkpoint_folder
from fedflower.strategies import Model, to_record
from fedflower.strategies.arrays import checksum, model_bytes


class FrozenWeights:
    """`holders` are the clients whose download has been counted. `arrays` is empty where the whole model trains."""

    def __init__(self, arrays: Model, run_folder: Path, holders: Collection[int]) -> None:
        self._arrays, self._run_folder, self.holders = arrays, run_folder, set(holders)
        self.reached: set[int] = set()
        """The clients that have them, if only for an evaluation."""

    def bytes_for(self, client: int) -> int:
        return 0 if client in self.holders else model_bytes(self._arrays)

    def attach(self, content: RecordDict, by_reference: bool) -> None:
        if self._arrays:
            content[FROZEN] = ConfigRecord({"path": str(self._file)}) if by_reference else self._record

    def counted(self, client: int) -> None:
        if self._arrays:
            self.holders.add(client)

    @cached_property
    def checksum(self) -> str:
        return checksum(self._arrays) if self._arrays else ""

    @cached_property
    def _record(self) -> ArrayRecord:
        return to_record(self._arrays)

    @cached_property
    def _file(self) -> Path:
        write_bytes(file := checkpoint_folder(self._run_folder).resolve() / "frozen.safetensors", save(self._arrays))
        return file
