"""Holds training images out for validation."""

from collections.abc import Sequence

import numpy as np

from fedflower.base.seeds import generator
from fedflower.config import Config


def hold_out(
    config: Config, labels: np.ndarray, rows: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each client's training rows, and its validation rows.

    Each class gives its share, and at least one image if it has two, spread evenly over the clients that hold it. An
    image that several clients hold is withheld from all of them, and is the first one's validation image.
    """
    if not config.validation_share:
        return list(rows), []
    held, first_place = np.unique(np.concatenate(rows).astype(np.int64), return_index=True)
    owners = np.repeat(np.arange(len(rows)), [len(each) for each in rows])[first_place]
    rng = generator(config.seed, "validation")
    order = np.lexsort((rng.random(len(held)), owners, labels[held]))
    is_chosen = np.zeros(len(held), dtype=bool)
    for of_class in np.split(order, np.flatnonzero(np.diff(labels[held][order])) + 1):
        if len(of_class) > 1:
            count = min(max(1, round(config.validation_share * len(of_class))), len(of_class) - 1)
            is_chosen[of_class[((rng.random() + np.arange(count)) * len(of_class) / count).astype(int)]] = True
    is_withheld = np.zeros(len(labels), dtype=bool)
    is_withheld[held[is_chosen]] = True
    chosen, chosen_owners = held[is_chosen], owners[is_chosen]
    return [each[~is_withheld[each]] for each in rows], [chosen[chosen_owners == c] for c in range(len(rows))]
