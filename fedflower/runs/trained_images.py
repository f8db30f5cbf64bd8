"""trained-images.npy: hashes of the images and groups that a run's clients hold, so that none is scored later."""

import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from fedflower.base.errors import InputError
from fedflower.data import Split, load_dataset, with_stored_range
from fedflower.runs.atomic import write_bytes
from fedflower.runs.reader import Run

FILE = "trained-images.npy"


def hashes_of(split: Split, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    return np.unique(np.concatenate([each[rows] for each in (split.pictures, split.groups) if each is not None]))


def is_among(split: Split, hashes: np.ndarray) -> np.ndarray:
    """A mask of the images that were trained on, or whose group was."""
    return np.isin(split.pictures, hashes) | (split.groups is not None and np.isin(split.groups, hashes))


def write_trained_images(folder: Path, split: Split, rows: Sequence[np.ndarray]) -> None:
    np.save(content := io.BytesIO(), hashes_of(split, np.concatenate(rows).astype(np.int64)))
    write_bytes(folder / FILE, content.getvalue())


def trained_images(run: Run) -> np.ndarray | None:
    """The hashes of the server's images. A private run or one of an earlier release has no file, and needs its data."""
    if (file := run.path / FILE).exists():
        try:
            return np.load(file, allow_pickle=False)
        except (OSError, ValueError, EOFError):
            raise InputError(f"{file} is damaged. Delete it, and the run's own data will take its place.") from None
    if run.partition and run.info["data"]:
        with suppress(InputError):
            dataset = load_dataset(with_stored_range(run.config, run.info))
            if dataset.fingerprint == run.info["data"]["fingerprint"]:
                return hashes_of(dataset.train, np.concatenate(run.partition + run.validation).astype(np.int64))
    return None
