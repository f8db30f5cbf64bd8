"""What every kind of source hands to the decoder: labelled images, not yet read."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedflower.base.errors import InputError
from fedflower.config import MAX_CLIENTS
from fedflower.data.names import TEST, TRAIN, VALIDATION, number_names

MAX_IMAGES = 20_000_000
MAX_CLASSES = 100_000
NO_LABEL = -1

Encoded = Path | bytes | np.ndarray


@dataclass(frozen=True)
class Part:
    """One split of a source. `fetch` gives the images of some rows, and `describe` names a row in a message."""

    labels: np.ndarray
    fetch: Callable[[Sequence[int]], Sequence[Encoded]]
    describe: Callable[[int], str]


@dataclass(frozen=True)
class Source:
    classes: tuple[str, ...]
    train: Part
    test: Part | None = None
    owners: np.ndarray | None = None
    owner_names: tuple[str, ...] = ()
    passed_over: tuple[str, ...] = ()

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


def refuse_above(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise InputError(f"The data set has more than {limit:,} {what}, which is the limit. Use a part of it.")


def testing_split(splits: Collection[str]) -> str | None:
    return next((split for split in (TEST, VALIDATION) if split in splits), None)


def source_of_files(
    files: Sequence[ImageFile], clients: Sequence[str] | None, passed_over: Sequence[str] = ()
) -> Source:
    """`clients` is None unless the partition is natural; it may name clients that have no file."""
    train = [file for file in files if file.split == TRAIN]
    tested = testing_split({file.split for file in files})
    test = [file for file in files if file.split == tested]
    if not train:
        train, test = test, []
    classes, class_index = number_names(file.label for file in train + test)
    owner_names, owner_index = number_names(clients or ())

    def part(members: Sequence[ImageFile]) -> Part:
        return Part(
            labels=np.array([class_index[file.label] for file in members], dtype=np.int64),
            fetch=lambda rows: [members[row].path for row in rows],
            describe=lambda row: str(members[row].path),
        )

    if clients is not None and (stray := next((file for file in train if file.client not in owner_index), None)):
        raise InputError(f"{stray.path} belongs to no client. Give it one, or choose another partition.")
    owners = None if clients is None else np.array([owner_index[file.client] for file in train], dtype=np.int64)
    return Source(classes, part(train), part(test) if test else None, owners, owner_names, tuple(passed_over))
