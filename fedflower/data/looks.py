"""`feature-skew`: each client's images in colours of its own, as if each had another camera.

The data set itself is changed, so whatever reads an image sees that look. It is applied as images are read.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
import xxhash

from fedflower.base.errors import InputError
from fedflower.base.seeds import generator
from fedflower.config import Config
from fedflower.data.dataset import NO_OWNER, Dataset, Split, fingerprint_of
from fedflower.data.splits import label_counts, split_clients

_MIDDLE_GREY = 127.5
_GREY = np.full((3, 3), 1 / 3)
_QUARTER_TURN = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)  # of a colour, about the axis of greys


class Look(NamedTuple):
    colours: tuple[float, ...]
    """The 3 x 4 matrix of an affine map of RGB, by rows."""
    tones: tuple[int, ...]
    """What each of the 256 values then becomes."""

    def on(self, images: np.ndarray) -> np.ndarray:
        from PIL import Image

        # Pillow works pixel by pixel, so the result does not depend on the batch, as a matrix product's may.
        tall = Image.fromarray(images.reshape(-1, *images.shape[-2:]))
        return np.asarray(tall.convert("RGB", self.colours).point(self.tones * 3)).reshape(images.shape)


@cache
def look_of(seed: int, strength: float, client: int) -> Look:
    hue, saturation, contrast, gamma, *cast = strength * generator(seed, "look", client).uniform(-1, 1, 7)
    turned = np.cos(np.pi * hue) * (np.eye(3) - _GREY) + np.sin(np.pi * hue) * _QUARTER_TURN
    matrix = 4 ** -abs(contrast) * (_GREY + 2**saturation * turned)
    shift = _MIDDLE_GREY * (1 - matrix.sum(axis=1)) + 64 * np.array(cast)
    tones = np.rint(255 * np.linspace(0, 1, 256) ** (2**gamma)).astype(int)
    return Look(tuple(np.column_stack([matrix, shift]).ravel().round(6).tolist()), tuple(tones.tolist()))


class ImagesWithLooks:
    """It reads like the array of images."""

    def __init__(self, plain: np.ndarray, owners: np.ndarray, config: Config) -> None:
        self.plain, self._owners, self._style = plain, owners, (config.seed, config.feature_skew)
        self.shape, self.dtype, self.nbytes = plain.shape, plain.dtype, plain.nbytes

    def __len__(self) -> int:
        return len(self.plain)

    def __getitem__(self, rows: int | slice | np.ndarray) -> np.ndarray:
        images, owners = np.array(self.plain[rows]), self._owners[rows]
        for client in np.unique(owners[owners != NO_OWNER]).tolist():
            images[owners == client] = look_of(*self._style, client).on(images[owners == client])
        return images

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self[:]


def with_looks(config: Config, dataset: Dataset) -> Dataset:
    """`config` is settled."""
    if not config.feature_skew:
        return dataset
    rows = split_clients(config, dataset)
    owners, test_owners = _holders(rows, len(dataset.train)), _test_owners(config, dataset, rows)
    looks = [look_of(config.seed, config.feature_skew, client) for client in range(len(rows))]
    # NO_OWNER finds the 0 at the end.
    hashes = np.array([*(xxhash.xxh3_64_intdigest(repr(look).encode()) for look in looks), 0], dtype=np.uint64)

    def restyled(split: Split, holders: np.ndarray) -> Split:
        images = cast(np.ndarray, ImagesWithLooks(split.images, holders, config))
        return replace(split, images=images, looks=hashes[holders])

    return replace(
        dataset,
        train=restyled(dataset.train, owners),
        test=dataset.test and restyled(dataset.test, test_owners),
        test_owners=test_owners,
        notes=(*dataset.notes, "Under feature-skew, each training and test image has the look of its client."),
        fingerprint=fingerprint_of(dataset.fingerprint, hashes.tolist(), owners.tolist(), test_owners.tolist()),
    )


def _holders(rows: Sequence[np.ndarray], images: int) -> np.ndarray:
    owners = np.full(images, NO_OWNER)
    for client, own in enumerate(rows):
        if (others := owners[own][owners[own] != NO_OWNER]).size:
            raise InputError(
                f"feature-skew gives each image the look of its client, and clients {others[0]} and {client} share "
                "images. Deal each image once, as dirichlet-disjoint = true does."
            )
        owners[own] = client
    return owners


def _test_owners(config: Config, dataset: Dataset, rows: Sequence[np.ndarray]) -> np.ndarray:
    """A class's test images are shared as its training images are, so that a client's own are like those."""
    labels = dataset.test.labels if dataset.test else np.zeros(0, dtype=np.int64)
    owners = np.full(len(labels), NO_OWNER) if dataset.test_owners is None else dataset.test_owners.copy()
    counts, rng = label_counts(dataset, rows), generator(config.seed, "test-looks")
    for label in np.unique(labels[owners == NO_OWNER]):
        free = rng.permutation(np.flatnonzero((labels == label) & (owners == NO_OWNER)))
        ends = np.cumsum(counts[:, label] if counts[:, label].any() else counts.sum(axis=1))
        owners[free] = np.searchsorted(ends, (rng.random() + np.arange(len(free))) * ends[-1] / len(free), "right")
    return owners
