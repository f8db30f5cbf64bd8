"""Finds the images that show one picture, by a perceptual hash. docs/audit.md has its rates."""

from collections.abc import Iterable

import imagehash
import numpy as np
from PIL import Image
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import radius_neighbors_graph

_SIDE, _MOST_DIFFERENT_BITS = 16, 18
_SHORT_SIDE = 10


def hashes_of(images: Iterable[np.ndarray], side: int = _SIDE) -> np.ndarray:
    """A row of bits for each image."""
    rows = [imagehash.phash(Image.fromarray(image), side).hash for image in images]
    return np.array(rows, dtype=bool).reshape(-1, side**2)


def short_hashes_of(images: Iterable[np.ndarray]) -> set[bytes]:
    """These are for tests of equality. Most copies keep every bit, and distinct pictures still differ."""
    return {np.packbits(row).tobytes() for row in hashes_of(images, _SHORT_SIDE)}


def copies_among(hashes: np.ndarray) -> list[np.ndarray]:
    """The positions of each picture that occurs more than once."""
    if not len(hashes):
        return []
    distinct, which = np.unique(hashes, axis=0, return_inverse=True)
    near = radius_neighbors_graph(distinct.astype(np.float32), (_MOST_DIFFERENT_BITS + 0.5) ** 0.5)
    pictures = connected_components(near, directed=False)[1][which.ravel()]
    order = np.argsort(pictures, kind="stable")
    together = np.split(order, np.flatnonzero(np.diff(pictures[order])) + 1)
    return sorted((each for each in together if len(each) > 1), key=lambda each: int(each[0]))
