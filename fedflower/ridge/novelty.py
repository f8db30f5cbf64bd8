"""Marks an image that is like none of the training images.

Its score is the largest output of a ridge head, over the root of its leverage z^T (A + lambda I)^-1 z. That is low both
between the classes, and in directions that no training image takes.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedflower.ridge.solving import Solver
from fedflower.ridge.sums import at_unit_length

FALSE_ALARMS = 0.05
FEWEST_SCORES = 20
_EDGES = np.concatenate([[-np.inf], np.geomspace(1e-3, 1e4, 700)])


@dataclass(frozen=True)
class Novelty:
    head: np.ndarray
    whitening: np.ndarray
    threshold: float = -np.inf

    @classmethod
    def of(cls, solver: Solver, threshold: float = -np.inf) -> Self:
        return cls(solver.head(_penalty(solver)), solver.whitening(_penalty(solver)), threshold)

    def scores(self, features: np.ndarray) -> np.ndarray:
        rows = at_unit_length(features)[0]
        return _scores(rows @ self.head, np.square(rows @ self.whitening).sum(axis=1))

    def marks(self, features: np.ndarray) -> np.ndarray:
        return self.scores(features) < self.threshold


def left_out_scores(
    solver: Solver, features: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """The scores that these training images would have if their group had not been trained on."""
    return _scores(*next(solver.left_out(at_unit_length(features)[0], labels, weights, groups, [_penalty(solver)])))


def histogram(scores: np.ndarray) -> np.ndarray:
    """The clients' histograms add up, where their quantiles would not."""
    return np.bincount(np.searchsorted(_EDGES, scores, side="right") - 1, minlength=len(_EDGES))


def threshold_from(*histograms: np.ndarray) -> float | None:
    """It follows from the first histogram that has enough images."""
    for counts in histograms:
        if counts.sum() >= FEWEST_SCORES:
            return float(_EDGES[np.searchsorted(counts.cumsum(), FALSE_ALARMS * counts.sum(), side="right")])
    return None


def _penalty(solver: Solver) -> float:
    return float(solver.total.mass.sum()) / len(solver.total.gram) / 4


def _scores(outputs: np.ndarray, leverages: np.ndarray) -> np.ndarray:
    return outputs.max(axis=1) / np.sqrt(np.maximum(leverages, 1e-30))
