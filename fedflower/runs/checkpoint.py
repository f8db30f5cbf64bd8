"""The manifest of a checkpoint. Replacing this one file is what commits a round."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from fedflower.base.errors import InputError
from fedflower.config import Scalar
from fedflower.runs.atomic import write_json


class Checkpoint(BaseModel):
    round: int
    settings: dict[str, Scalar]
    initial_checksum: str
    segments_checksum: str  # of where each weight lies in a stored model
    partition_checksum: str
    strategy: dict[str, Any] | None = None  # None before the first round
    state_rounds: dict[int, int] = {}
    device_fingerprints: dict[int, str] = {}
    frozen_holders: list[int] = []
    observers: dict[str, dict[str, Any]] = {}

    def commit(self, run_folder: Path) -> None:
        content = self.model_dump(mode="json")
        write_json(_manifest(run_folder), {"checksum": checksum(content), "checkpoint": content})

    @classmethod
    def read(cls, run_folder: Path) -> "Checkpoint":
        file = _manifest(run_folder)
        try:
            stored = json.loads(file.read_bytes())
            if stored["checksum"] == checksum(stored["checkpoint"]):
                return cls.model_validate(stored["checkpoint"])
            cause = "it differs from what was written"
        except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
            cause = str(error)
        raise damaged(f"{file}: {cause}")


def checkpoint_folder(run_folder: Path) -> Path:
    return run_folder / "checkpoint"


def checksum(content: Any) -> str:
    """The checksum of bytes, or of anything that JSON can hold."""
    encoded = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(encoded).hexdigest()[:32]


def damaged(cause: str) -> InputError:
    return InputError(
        f"The checkpoint is damaged: {cause}. Nothing was changed. Restore it from a copy, or start a new run."
    )


def _manifest(run_folder: Path) -> Path:
    return checkpoint_folder(run_folder) / "manifest.json"
