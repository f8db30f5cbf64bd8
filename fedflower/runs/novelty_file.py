"""unknown.safetensors: what tells that a photo is like none of a run's training images."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from fedflower.base.errors import InputError
from fedflower.ridge.novelty import Novelty
from fedflower.runs.atomic import write_bytes

FROZEN_FILE = "unknown.safetensors"


def write_novelty(folder: Path, novelty: Novelty, model_file: Path | None = None) -> None:
    """With a `model_file` it holds for that model alone, and otherwise for all of a run whose backbone is frozen."""
    arrays = {name: np.ascontiguousarray(value, dtype=np.float32) for name, value in vars(novelty).items()}
    write_bytes(_file_for(model_file) if model_file else folder / FROZEN_FILE, save(arrays))


def read_novelty(model_file: Path) -> Novelty | None:
    for file in (model_file.with_name(FROZEN_FILE), _file_for(model_file)):
        if file.exists():
            try:
                arrays = load_file(file)
                return Novelty(arrays["head"], arrays["whitening"], arrays["threshold"].item())
            except (OSError, SafetensorError, KeyError):
                raise InputError(f"{file} is damaged. Restore it, or delete it to predict without the mark.") from None
    return None


def prune_novelty(folder: Path, model_files: list[Path]) -> None:
    for file in set(folder.glob("unknown-round-*.safetensors")) - set(map(_file_for, model_files)):
        file.unlink()


def _file_for(model_file: Path) -> Path:
    """Its name has the model's round, so that a later model is never judged by it."""
    with safe_open(model_file, "numpy") as opened:
        return model_file.with_name(f"unknown-round-{int((opened.metadata() or {}).get('round', 0))}.safetensors")
