"""The images and the device on which a stored run's models are examined."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch

from fedflower.base.errors import InputError
from fedflower.config import DEVICE_DATA, Config, Scalar, canonical_key
from fedflower.data import Dataset, Split, load_dataset, relabel, with_stored_range
from fedflower.data.loading import READING_KEYS
from fedflower.data.owners import with_partition
from fedflower.models.stored import preprocessor
from fedflower.runs.reader import Run, load_run
from fedflower.training.client_data import ClientData


def as_run(run: Run | str | Path) -> Run:
    return run if isinstance(run, Run) else load_run(run)


def own_dataset(run: Run, remedy: str, reading: Mapping[str, Scalar] | None = None) -> Dataset:
    """The data that the run trained on. `remedy` ends the message when it cannot be had."""
    if run.config.dataset == DEVICE_DATA:
        raise InputError(f"{run.path} has dataset = devices, so its images are on the devices. {remedy}")
    dataset = load_dataset(with_stored_range(run.config, run.info).replace(**(reading or {})))
    if dataset.fingerprint != run.info["data"]["fingerprint"]:
        raise InputError(
            f"dataset = {run.config.dataset!r} has changed since the run began, or is now read in another way "
            f"(`fedflower partition` shows how). {remedy}"
        )
    return dataset


def scaling_of(run: Run) -> str:
    return with_stored_range(run.config, run.info).pixel_range


def scored_dataset(
    run: Run, dataset: str | Path | None = None, settings: Mapping[str, Scalar] | None = None
) -> Dataset:
    """The run's own data or another set, labelled by the run's classes. Without a test split, all of it is one."""
    reading = {canonical_key(key): value for key, value in (settings or {}).items()}
    if not set(reading) <= set(READING_KEYS):
        raise InputError(f"--set says how the images are read. It takes {', '.join(READING_KEYS)}.")
    if dataset is None:
        loaded = own_dataset(run, "Name the images to use with --dataset PATH.", reading)
    else:
        whole = {"dataset": str(dataset), "image-size": run.info["image_size"], "test-share": 0.0}
        inherited: dict[str, Scalar] = {"image-fit": run.config.image_fit, "class-names": run.config.class_names}
        config = with_partition(Config.parse({"pixel-range": scaling_of(run)} | inherited | reading | whole))
        loaded = relabel(load_dataset(config, is_part=True), run.info["classes"])
    if loaded.test is None:
        whole_note = ("The data has no labelled test split, so all its labelled images are scored.",)
        notes = loaded.notes + (whole_note if loaded.skipped else ())
        loaded = replace(loaded, test=loaded.train, test_owners=loaded.owners, notes=notes)
    if not loaded.test:
        raise InputError(f"{dataset or run.config.dataset} has no readable test image. Check the files.")
    return loaded


def testing_data(
    run: Run, dataset: str | Path | None = None, settings: Mapping[str, Scalar] | None = None
) -> tuple[Split, tuple[str, ...]]:
    """The images to score, and what the user should know of how they were read."""
    loaded = scored_dataset(run, dataset, settings)
    return cast(Split, loaded.test), loaded.notes


def testing_images(run: Run, dataset: str | Path | None = None, settings: Mapping[str, Scalar] | None = None) -> Split:
    return testing_data(run, dataset, settings)[0]


def model_inputs(run: Run, split: Split, rows: np.ndarray, device: torch.device) -> ClientData:
    return ClientData(split, rows, preprocessor(run), run.info["input_size"], device)
