"""Sets of arrays of any size in one file: compressed messages that wait to be relayed, and what parts remember."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash
from safetensors.numpy import load, save

from ..arrays import Model


class DamagedStoreError(ValueError):
    """A stored generation is missing, or differs from what was written."""


@dataclass
class ArrayFile:
    path: Path
    index: dict[str, str] = field(default_factory=dict)
    """For each key: the offset, the length and the checksum, with spaces between them."""

    def put(self, key: str, arrays: Model) -> None:
        content = save({name: np.require(array, requirements="C") for name, array in arrays.items()})
        with open(self.path, "ab") as file:
            self.index[key] = f"{file.tell()} {len(content)} {xxhash.xxh3_64_hexdigest(content)}"
            file.write(content)

    def get(self, key: str) -> Model:
        offset, length, checksum = self.index[key].split()
        try:
            with open(self.path, "rb") as file:
                content = os.pread(file.fileno(), int(length), int(offset))
        except OSError as error:
            raise DamagedStoreError(f"{self.path} cannot be read: {error}") from None
        if xxhash.xxh3_64_hexdigest(content) != checksum:
            raise DamagedStoreError(f"{self.path}: {key} differs from what was written")
        return load(content)
