"""What is signed or bound into a ciphertext, and the form in which it travels."""

import hashlib
import json
from collections.abc import Mapping
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from fedflower.base.errors import ProtocolError


class Wire(BaseModel):
    """It travels as an array of bytes, so that it is counted like any other."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="hex", val_json_bytes="hex")

    def to_array(self) -> np.ndarray:
        return np.frombuffer(self.model_dump_json().encode(), np.uint8)

    @classmethod
    def from_array(cls, array: np.ndarray | None) -> Self:
        try:
            return cls.model_validate_json(b"" if array is None else array.tobytes())
        except ValidationError:
            raise ProtocolError(f"a message of the blind protocol is no {cls.__name__}") from None


def statement(purpose: str, *fields: object) -> bytes:
    """Bytes that no other purpose or fields give, and that no certificate or request of Flower's begins with."""
    return b"fedflower " + json.dumps([purpose, *fields], sort_keys=True, default=_plain).encode()


def digest(purpose: str, *fields: object) -> bytes:
    return hashlib.sha256(statement(purpose, *fields)).digest()


def digest_of_arrays(*models: Mapping[str, np.ndarray]) -> bytes:
    def hashed(array: np.ndarray) -> tuple[object, ...]:
        return array.dtype.str, array.shape, hashlib.sha256(np.ascontiguousarray(array).data).digest()

    return digest("arrays", *({name: hashed(array) for name, array in model.items()} for model in models))


def _plain(value: bytes | BaseModel) -> object:
    return value.hex() if isinstance(value, bytes) else value.model_dump(mode="json")
