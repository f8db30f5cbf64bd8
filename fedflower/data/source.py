"""What every kind of source hands to the decoder: labelled images, not yet read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedflower.base.errors import InputError
from fedflower.config import MAX_CLIENTS
from fedflower.data.account import Account
from fedflower.data.names import TRAIN

MAX_IMAGES = 20_000_000
MAX_CLASSES = 100_000
NO_LABEL = -1
NO_GROUP = 0


class Unavailable(NamedTuple):
    reason: str


Encoded = Path | bytes | np.ndarray | Unavailable


@dataclass(frozen=True)
class EncodedSplit:
    """One split of a source. `fetch` gives the images of some rows, and `describe` names a row in a message."""

    labels: np.ndarray
    fetch: Callable[[Sequence[int]], Sequence[Encoded]]
    describe: Callable[[int], str]
    owners: np.ndarray | None = None
    groups: np.ndarray | None = None
    """A hash of each row's patient or other group, where the data names any."""
    source_rows: np.ndarray | None = None
    """Each row's number in the whole source, where the user can tell that too."""


@dataclass(frozen=True)
class Source:
    classes: tuple[str, ...]
    train: EncodedSplit
    test: EncodedSplit | None = None
    owner_names: tuple[str, ...] = ()
    account: Account = field(default_factory=Account)
    is_fixed: bool = False
    """No image is ever added or removed."""

    def __post_init__(self) -> None:
        images = len(self.train.labels) + (len(self.test.labels) if self.test else 0)
        refuse_above(MAX_IMAGES, images, "images")
        refuse_above(MAX_CLASSES, len(self.classes), "classes")
        refuse_above(MAX_CLIENTS, len(self.owner_names), "clients")


class ImageFile(NamedTuple):
    path: Path
    label: str
    split: str = TRAIN
    client: str = ""
    group: str = ""


def refuse_above(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise InputError(f"The data set has more than {limit:,} {what}, which is the limit. Use a part of it.")
