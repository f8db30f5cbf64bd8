"""Holds images out for testing and for validation.

Each group draws its side from its own hash, so no image moves when others come or go. An image that the data puts in no
group forms one with its copies. The draws ignore the seed, so the runs of a study share their held-out images.
"""

import zlib
from collections.abc import Sequence

import numpy as np

from fedflower.config import Config
from fedflower.data.dataset import Split
from fedflower.data.exact_shares import exact_validation_share

TEST_DRAW, VALIDATION_DRAW = "test", "validation"


def draws(groups: np.ndarray, purpose: str) -> np.ndarray:
    """A number in 0..1 for each group's hash. The mixing is SplitMix64's, and may never change."""
    mixed = groups ^ np.uint64(zlib.crc32(purpose.encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return ((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(11)) / 2**53


def held_out(
    groups: np.ndarray, labels: np.ndarray, owners: np.ndarray | None, share: float, purpose: str
) -> np.ndarray:
    """A mask of about `share` of the rows. Only a class or a client that the draws leave on one side is corrected."""
    distinct, group_of = np.unique(groups, return_inverse=True)
    draw = draws(distinct, purpose)
    is_held, rising = draw < share, np.argsort(draw[group_of], kind="stable")

    def ends_of(kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """For each kind, the groups with its lowest and its highest draw, its rows, and those of them that are held."""
        _, first, kind_of, rows = np.unique(kinds[rising], return_index=True, return_inverse=True, return_counts=True)
        last = np.unique(kinds[rising[::-1]], return_index=True)[1]
        held = np.bincount(kind_of, is_held[group_of[rising]])
        return group_of[rising[first]], group_of[rising[::-1][last]], rows, held

    lowest, highest, rows, held = ends_of(labels)
    can_give = (held == 0) & (lowest != highest)
    is_held[lowest[can_give & (rows * share > 0.5)]] = True
    if not is_held.any():
        is_held[lowest[can_give][:1]] = True
    for kinds in (labels,) if owners is None else (labels, owners):
        _, highest, rows, held = ends_of(kinds)
        is_held[highest[held == rows]] = False
    return is_held[group_of]


def hold_out(config: Config, split: Split, rows: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each client's training rows, and its validation rows.

    An image that several clients hold is withheld from all of them, and is the first one's validation image.
    """
    if not config.validation_share:
        return list(rows), []
    dealt, first_place = np.unique(np.concatenate(rows).astype(np.int64), return_index=True)
    owners = np.repeat(np.arange(len(rows)), [len(each) for each in rows])[first_place]
    if split.groups is None:
        is_withheld = is_scored = exact_validation_share(config, split.labels[dealt], owners)
    else:
        is_withheld = held_out(
            split.groups[dealt], split.labels[dealt], owners, config.validation_share, VALIDATION_DRAW
        )
        is_scored = is_withheld & ~np.isin(split.pictures[dealt], split.pictures[dealt[~is_withheld]])
    trains = np.ones(len(split), dtype=bool)
    trains[dealt[is_withheld]] = False
    scored, scorers = dealt[is_scored], owners[is_scored]
    return [each[trains[each]] for each in rows], [scored[scorers == client] for client in range(len(rows))]
