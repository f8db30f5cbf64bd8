"""Which images of another data set a run has never trained on."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from fedflower.base.errors import InputError
from fedflower.base.text import counted
from fedflower.client.state import state_folder
from fedflower.data import Dataset, Split, cache, load_dataset, with_stored_range
from fedflower.runs.checkpoint import Checkpoint
from fedflower.runs.reader import Run
from fedflower.runs.trained_images import hashes_of, is_among, trained_images


def new_rows(run: Run, split: Split, path: str, sites: tuple[str, ...]) -> tuple[np.ndarray, list[str]]:
    """The rows that may be scored, and what the user should know of the others. `split` was read from `path`."""
    known = [] if (on_the_server := trained_images(run)) is None else [on_the_server]
    if not run.info["simulated"]:
        known += [hashes_of(dataset.train) for dataset in _of_devices(run, path, sites)]
    if not known:
        where = "have changed or moved" if run.info["data"] else "are on its devices"
        return np.arange(len(split)), [f"The run's own images {where}, so any that are among these cannot be left out."]
    is_known = is_among(split, np.concatenate(known))
    if is_known.all():
        raise InputError(
            f"The run has trained on all {counted(len(split), 'image')} of {path}, or on their groups, so a score "
            "would mean nothing. Give new images, or --set group-column=none if the groups only share their names."
        )
    note = f"Left out {is_known.sum():,} of {len(split):,} images, since the run has trained on them or on their group."
    return np.flatnonzero(~is_known), [note] if is_known.any() else []


def _of_devices(run: Run, path: str, sites: tuple[str, ...]) -> Iterator[Dataset]:
    """The server has only a fingerprint of a device's data. That is enough to recognise an unchanged folder."""
    for folder in state_folder({}, str(run.info["id"])).glob("images-*"):
        if kept := cache.open_kept(folder):
            yield kept
    try:
        fingerprints = set(Checkpoint.read(run.path).device_fingerprints.values()) - {""}
    except InputError:
        return
    as_a_device = with_stored_range(run.config, run.info).replace(
        partition="iid", skip_unreadable=True, test_share=0.0 if run.info["data"] else run.config.test_share
    )
    folders = [folder for site in sites if (folder := Path(path, site).expanduser()).is_dir()]
    for candidate in [path, *map(str, folders)] if fingerprints and run.config.dp_level == "none" else ():
        with suppress(InputError):
            if (dataset := load_dataset(as_a_device.replace(dataset=candidate))).fingerprint in fingerprints:
                yield dataset
