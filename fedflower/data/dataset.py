"""A decoded data set, as the rest of fedflower sees it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedflower.base.errors import InputError, did_you_mean
from fedflower.config import Config
from fedflower.config.keys.data import AUTO_RANGE
from fedflower.data.class_names import positions_among

Channels = tuple[float, float, float]

NO_OWNER = -1

_HALF: Channels = (0.5, 0.5, 0.5)
_IMAGENET: tuple[Channels, Channels] = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True, eq=False)
class Split:
    images: np.ndarray
    """Read-only uint8, N x H x W x 3, mapped from the cache."""
    labels: np.ndarray
    """int64 indices into the data set's classes."""
    pictures: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.uint64))
    """A hash of each image's pixels."""
    groups: np.ndarray | None = None
    """A hash that the images share which must stay on one side. A set with exact shares has none."""
    source_rows: np.ndarray | None = None
    """Each image's row in the source, before any was held out or left out. Folders and label tables have none."""
    looks: np.ndarray | None = None
    """Under `feature-skew`, a hash of each image's look. `pictures` and `groups` are those of the unchanged images."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def appearances(self) -> np.ndarray:
        """A hash of each image as a model sees it."""
        return self.pictures if self.looks is None else self.pictures ^ self.looks

    @property
    def groups_or_pictures(self) -> np.ndarray:
        """Without groups, only the copies of a picture belong together."""
        return self.pictures if self.groups is None else self.groups


@dataclass(frozen=True)
class Reading:
    """How a source was understood."""

    rows: int = 0
    """The rows or image files that the source has. Each is a training image, a test image, or left out."""
    taken: dict[str, str] = field(default_factory=dict)
    """Which column, folder or file was taken for what."""
    left_out: dict[str, int] = field(default_factory=dict)
    """The number of rows for each reason."""


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Split
    test: Split | None
    classes: tuple[str, ...]
    mean: Channels
    """Of the training split, for pixels in 0..1; likewise `std`."""
    std: Channels
    image_size: int
    fingerprint: str
    """A hash of pixels, labels, owners and class names, whatever their path."""
    owners: np.ndarray | None = None
    """With `partition = natural`, each training row's index into `owner_names`."""
    owner_names: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    """Every row or image that was left out, with its reason."""
    test_owners: np.ndarray | None = None
    """With `partition = natural` or `feature-skew`, each test row's client; NO_OWNER where it is no client's."""
    notes: tuple[str, ...] = ()
    """What a run must say about the data at its start, in whole sentences."""
    pixel_range: str = AUTO_RANGE
    """The `pixel-range` that gives other images this set's scaling. It is `auto` only if all images have 8 bits."""
    reading: Reading = field(default_factory=Reading)


def relabel(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """Number a device's labels by the fleet's class list, which may hold classes that the device lacks."""
    classes = tuple(classes)
    if classes == dataset.classes:
        return dataset
    mapping = np.array(positions_among(classes, dataset.classes), dtype=np.int64)
    if unknown := [name for name, index in zip(dataset.classes, mapping, strict=True) if index < 0]:
        raise InputError(
            f"The data set has classes that the run does not know: {', '.join(map(repr, unknown[:20]))}."
            f"{did_you_mean(unknown[0], classes)} Rename or remove them, or add them to the run's classes."
        )

    def renumber(split: Split) -> Split:
        return replace(split, labels=mapping[split.labels])

    return replace(
        dataset,
        train=renumber(dataset.train),
        test=None if dataset.test is None else renumber(dataset.test),
        classes=classes,
        fingerprint=fingerprint_of(dataset.fingerprint, classes),
    )


def normalization(config: Config, dataset: Dataset | None) -> tuple[Channels, Channels]:
    """The mean and standard deviation per channel, for pixels in 0..1."""
    if config.normalization == "imagenet":
        return _IMAGENET
    if config.normalization == "half" or dataset is None:
        return _HALF, _HALF
    return dataset.mean, dataset.std


def fingerprint_of(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]
