"""Holds out an exact share of each class. One more image reshuffles that, so it serves only data that cannot change:
the embedded digits, and the sets of runs that were stored with `rules-version = 1`."""

import numpy as np

from fedflower.base.seeds import generator
from fedflower.config import Config


def exact_test_share(labels: np.ndarray, owners: np.ndarray | None, share: float) -> np.ndarray:
    """A mask of `share` of each class, which leaves every class and every client a training image."""
    order = generator(0, "hold-out").permutation(len(labels))
    spare = np.ones(len(labels), dtype=bool)
    for groups in (labels,) if owners is None else (labels, owners):
        spare[np.unique(groups[order], return_index=True)[1]] = False
    candidates = order[spare]
    by_class = candidates[np.argsort(labels[candidates], kind="stable")]
    values, counts = np.unique(labels, return_counts=True)
    quota = np.rint(share * counts)[np.searchsorted(values, labels[by_class])]
    rank = np.arange(len(by_class)) - np.searchsorted(labels[by_class], labels[by_class])
    mask = np.zeros(len(labels), dtype=bool)
    mask[by_class[rank < quota]] = True
    if not mask.any():
        mask[candidates[:1]] = True
    return mask


def exact_validation_share(config: Config, labels: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Each class gives its share, and at least one image if it has two, spread evenly over the clients that hold it."""
    rng = generator(config.seed, "validation")
    order = np.lexsort((rng.random(len(labels)), owners, labels))
    is_chosen = np.zeros(len(labels), dtype=bool)
    for of_class in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(of_class) > 1:
            count = min(max(1, round(config.validation_share * len(of_class))), len(of_class) - 1)
            is_chosen[of_class[((rng.random() + np.arange(count)) * len(of_class) / count).astype(int)]] = True
    return is_chosen
