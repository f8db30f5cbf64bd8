"""A device's images in one run. They are those that it had at the start, whatever becomes of its folder."""

import hmac
import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flwr.app import UserConfig

from fedflower.base import owner_only
from fedflower.base.text import counted
from fedflower.client.causes import SEE_LOG, TellableError, gist, log
from fedflower.client.state import fingerprint_key, make_state_folder, state_folder
from fedflower.config import Config
from fedflower.data import Dataset, cache
from fedflower.data.account import COMPANION, COPY, SAME_GROUP, UNREADABLE
from fedflower.data.dataset import fingerprint_of
from fedflower.data.holding_out import TEST_DRAW, VALIDATION_DRAW, draws, hold_out
from fedflower.data.loading import plain_dataset
from fedflower.data.looks import with_looks
from fedflower.privacy.refusals import check_scaling
from fedflower.protocol.messages import Job
from fedflower.protocol.nodes import NodeQuery

_WHY_UNREADABLE = ("no label", "no such file", "not an image in a supported format", "Permission denied")
_WHY_LEFT_OUT = (
    UNREADABLE, COPY, SAME_GROUP, COMPANION, "marked as unlabelled", "repeats an earlier line", "in no class folder",
    "in the unused",
)  # fmt: skip


class Rows(NamedTuple):
    """A client's rows of the training split. `test` is None where the data set's own test split is scored."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray | None = None


@dataclass(frozen=True)
class OwnImages:
    dataset: Dataset
    fingerprint: str
    """As the server hears it."""
    config: Config
    run: NodeQuery | Job

    @cached_property
    def rows(self) -> Rows:
        config, split = self.config, self.dataset.train
        if not self.run.count_epsilon:
            (rows,), held_out = hold_out(config, split, [np.arange(len(split))])
            return Rows(rows, held_out[0] if held_out else rows[:0])
        # The server hears how many are held out. So no class is corrected, and no other image has a say in one's side.
        groups = split.groups_or_pictures
        is_test = draws(groups, TEST_DRAW) < (0 if self.run.server_has_test or self.dataset.test else config.test_share)
        is_validation = ~is_test & (draws(groups, VALIDATION_DRAW) < config.validation_share)
        test, validation, train = map(np.flatnonzero, (is_test, is_validation, ~is_test & ~is_validation))
        return Rows(train, validation, test if len(test) else None)


def own_images(
    node_config: UserConfig, config: Config, run: NodeQuery | Job, known: Collection[str] | None = None
) -> OwnImages:
    """Until their fingerprint is `known` to the server, the folder is read anew, so that it can be mended."""

    def described(dataset: Dataset) -> OwnImages:
        return OwnImages(dataset, _told_fingerprint(dataset, config, node_config, run), config, run)

    if config.feature_skew:
        raise TellableError("feature-skew changes the images that the server deals, and this device has its own")
    path = str(node_config["dataset"])
    folder = _kept_folder(node_config, run.run_id, path)
    if (kept := cache.open_kept(folder)) and (known is None or described(kept).fingerprint in known):
        return described(kept)
    # It holds out a share only when the devices do the evaluating.
    test_share = 0.0 if run.server_has_test or run.count_epsilon else config.test_share
    own = config.replace(dataset=path, image_size=run.image_size, test_share=test_share, partition="iid")
    dataset = _read(own, is_part=True)
    check_scaling(config, dataset)
    if known is not None:  # in a round it is too late to begin with other images
        _keep(dataset, folder)
    return described(dataset)


def copy_of_the_servers(node_config: UserConfig, job: Job) -> Dataset:
    """The data set of a device that trains on the rows that the server deals it."""
    folder = _kept_folder(node_config, job.run_id, "")
    if kept := cache.open_kept(folder):
        return with_looks(job.config, kept)
    plain = _read(job.config)
    dataset = with_looks(job.config, plain)
    if dataset.fingerprint == job.fingerprint and os.path.exists(os.path.expanduser(job.config.dataset)):
        _keep(plain, folder)
    return dataset


def told_notes(dataset: Dataset) -> tuple[str, ...]:
    """What the server hears of how the data was read."""
    reading, reasons = dataset.reading, Counter[str]()
    for reason, count in reading.left_out.items():
        known = next((words for words in _WHY_LEFT_OUT if reason.startswith(words)), "for another reason")
        reasons[known + " split" * known.endswith("unused")] += count
    left_out = "; ".join(f"{count:,} {reason}" for reason, count in reasons.items())
    notes = [f"Left out {reasons.total():,} of {reading.rows:,} rows: {left_out}."] if reasons.total() else []
    others = (note for note in dataset.notes if not note.startswith(("Left out", "Skipped")))
    notes += dict.fromkeys(gist(note, "there is a note on how its data was read") for note in others)
    return tuple(f"{note} {SEE_LOG}" for note in notes)


def _read(config: Config, is_part: bool = False) -> Dataset:
    dataset = plain_dataset(config.replace(skip_unreadable=True), is_part)
    for line in (*dataset.notes, *dataset.skipped):
        log(line)
    if (count := dataset.reading.left_out.get(UNREADABLE)) and not config.skip_unreadable:
        lines = dataset.skipped[:count]
        whys = Counter(next((why for why in _WHY_UNREADABLE if line.endswith(why)), "damaged") for line in lines)
        raise TellableError(
            f"{counted(count, 'image')} cannot be read ({'; '.join(f'{n:,}: {why}' for why, n in whys.items())}). "
            "The device's log names each. Mend or remove them, or set skip-unreadable = true."
        )
    return dataset


def _kept_folder(node_config: UserConfig, run_id: str, path: str) -> Path:
    """Devices on one machine may share a state folder."""
    return state_folder(node_config, run_id) / f"images-{fingerprint_of(path)[:8]}"


def _keep(dataset: Dataset, folder: Path) -> None:
    make_state_folder(folder.parent.parent)
    owner_only.make_folder(folder.parent)
    cache.keep(dataset, folder, folder.parent.parent.glob(f"*/{folder.name}"))


def _told_fingerprint(dataset: Dataset, config: Config, node_config: UserConfig, run: NodeQuery | Job) -> str:
    """A plain hash lets the server test a guess about the images, so a private run's takes a key that stays here.

    With the run's id in it, it does not tell either whether the images have changed between two runs.
    """
    if config.dp_level == "none":
        return dataset.fingerprint
    hashed = dataset.fingerprint + (run.run_id if run.count_epsilon else "")
    return hmac.new(fingerprint_key(node_config), hashed.encode(), "sha256").hexdigest()[:32]
