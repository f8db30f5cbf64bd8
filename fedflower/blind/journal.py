"""What each side has done in the present round, kept on disk, so that a retry or a resume does nothing anew."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from fedflower.base import owner_only
from fedflower.base.errors import InputError, ProtocolError
from fedflower.runs.atomic import write_bytes
from fedflower.strategies import Model

_REQUEST = "request"


class Journal:
    """Opening one deletes the earlier rounds with their secrets. After that, no earlier round can be opened."""

    def __init__(self, folder: Path, server_round: int) -> None:
        owner_only.make_folder(folder)
        rounds = {int(each.name): each for each in folder.iterdir() if each.name.isdecimal()}
        if server_round < max(rounds, default=0):
            raise ProtocolError(f"round {max(rounds)} has begun, so round {server_round} cannot be hidden again")
        owner_only.make_folder(folder / str(server_round))
        self._folder = folder / str(server_round)
        if server_round not in rounds:
            write_bytes(folder / "latest", str(server_round).encode())  # which puts the new folder on disk too
        for number in rounds.keys() - {server_round}:
            shutil.rmtree(rounds[number])

    def read(self, step: str) -> Model | None:
        if not (file := self._file(step)).exists():
            return None
        try:
            return load_file(file)
        except SafetensorError as error:
            raise InputError(f"{file} is damaged ({error}). Start a new run.") from None

    def write(self, step: str, arrays: Model) -> None:
        write_bytes(self._file(step), save({name: np.require(a, requirements="C") for name, a in arrays.items()}))

    def forget(self, step: str) -> None:
        self._file(step).unlink(missing_ok=True)

    def once(self, step: str, request: bytes, take: Callable[[], Model]) -> Model:
        """The step's result, stored before it is returned. The same request gets it again, and another is refused."""
        if (stored := self.read(step)) is None:
            self.write(step, stored := take() | {_REQUEST: np.frombuffer(request, np.uint8)})
        if stored.pop(_REQUEST).tobytes() != request:
            raise ProtocolError("it has taken this step of the round before, for another request")
        return stored

    def _file(self, step: str) -> Path:
        if not re.fullmatch(r"[a-z:.-]{1,80}", step):
            raise ProtocolError("a sum has a name that fedflower never gives")
        return self._folder / f"{step.replace(':', '_')}.safetensors"
