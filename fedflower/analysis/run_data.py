"""The images and the device on which a stored run's models are examined."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from fedflower.base.errors import InputError
from fedflower.config import DEVICE_DATA, Config, Scalar, canonical_key
from fedflower.data import Dataset, Split, load_dataset, relabel
from fedflower.models.stored import preprocessor
from fedflower.runs.reader import Run, load_run
from fedflower.training.client_data import ClientData

READING_KEYS = ("image-column", "label-column", "partition", "skip-unreadable")


def as_run(run: Run | str | Path) -> Run:
    return run if isinstance(run, Run) else load_run(run)


def own_dataset(run: Run, remedy: str) -> Dataset:
    """The data that the run trained on. `remedy` ends the message when it cannot be had."""
    if run.config.dataset == DEVICE_DATA:
        raise InputError(f"{run.path} has dataset = devices, so its images are on the devices. {remedy}")
    dataset = load_dataset(run.config)
    if dataset.fingerprint != run.info["data"]["fingerprint"]:
        raise InputError(f"dataset = {run.config.dataset!r} has changed since the run began. {remedy}")
    return dataset


def testing_images(run: Run, dataset: str | Path | None = None, settings: Mapping[str, Scalar] | None = None) -> Split:
    """The run's test split; or another data set's, or all of it where it has none, labelled by the run's classes."""
    reading = {canonical_key(key): value for key, value in (settings or {}).items()}
    if reading and (dataset is None or not set(reading) <= set(READING_KEYS)):
        raise InputError(
            f"--set says how --dataset is read. It needs that option, and takes {', '.join(READING_KEYS)}."
        )
    if dataset is None:
        loaded = own_dataset(run, "Name the images to use with --dataset PATH.")
    else:
        whole = {"dataset": str(dataset), "image-size": run.info["image_size"], "test-share": 0.0}
        loaded = relabel(load_dataset(Config.parse(reading | whole)), run.info["classes"])
    split = loaded.train if loaded.test is None else loaded.test
    if not len(split):
        raise InputError(f"{dataset or run.config.dataset} has no readable test image. Check the files.")
    return split


def model_inputs(run: Run, split: Split, rows: np.ndarray, device: torch.device) -> ClientData:
    return ClientData(split, rows, preprocessor(run), run.info["input_size"], device)
