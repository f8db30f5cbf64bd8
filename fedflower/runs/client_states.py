"""What clients keep between their rounds: a safetensors file per client and round."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedflower.base import owner_only
from fedflower.base.errors import InputError
from fedflower.runs.atomic import write_bytes


class ClientStates:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, client: int, server_round: int, state: Mapping[str, np.ndarray]) -> None:
        arrays = {name: np.require(array, requirements="C") for name, array in state.items()}
        file = self._file(client, server_round)
        for folder in (self.folder, file.parent):
            owner_only.make_folder(folder)
        write_bytes(file, save(arrays, {"checksum": _checksum(arrays)}))
        owner_only.close(file)

    def load(self, client: int, server_round: int) -> dict[str, np.ndarray]:
        """Round 0 is before a client's first, when it has no state."""
        if not server_round:
            return {}
        file = self._file(client, server_round)
        try:
            with safe_open(file, "numpy") as stored:
                state = {name: stored.get_tensor(name) for name in list(stored.keys())}
                if (stored.metadata() or {}).get("checksum") == _checksum(state):
                    return state
            cause = "it differs from what was written"
        except (OSError, SafetensorError) as error:
            cause = str(error)
        raise InputError(f"The state of client {client} in {file} is missing or damaged ({cause}). Restore the file.")

    def prune(self, client: int, before: int, keep: Collection[int] = ()) -> None:
        """Only earlier rounds go, so a straggler can never delete what a later round wrote."""
        folder = self._file(client, 0).parent
        for file in [*folder.glob("round-*.safetensors"), *folder.glob(".round-*.partial")]:
            number = int(file.name.partition("-")[2].partition(".")[0])
            if number < before and (number not in keep or file.suffix == ".partial"):
                file.unlink(missing_ok=True)

    def _file(self, client: int, server_round: int) -> Path:
        return self.folder / f"client-{client}" / f"round-{server_round}.safetensors"


def _checksum(state: Mapping[str, np.ndarray]) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(state):
        digest.update(state[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
