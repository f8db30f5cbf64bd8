"""The head W = (A + lambda I)^-1 B, and the choice of lambda and of the logits' scale on images that were left out."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy.special import logsumexp

from fedflower.ridge.sums import Sums, at_unit_length

PENALTIES = np.logspace(-6, 3, 19)
SCALES = np.logspace(0, 12, 61, base=2)
"""Factors from an output at a feature's mean length to a logit."""
_LARGEST_GROUP = 512
_ROWS_AT_ONCE = 256


class Solver:
    """One decomposition of A serves every lambda. Eigenvalues up to `noise` are taken for 0."""

    def __init__(self, total: Sums, noise: float = 0.0) -> None:
        values, self._vectors = np.linalg.eigh(total.gram)
        self.total, self._values = total, np.where(values > noise, values, 0)
        self._targets = self._vectors.T @ total.targets

    def head(self, penalty: float) -> np.ndarray:
        """A column per class."""
        return self._vectors @ (self._targets / (self._values + penalty)[:, None])

    def calibrated_head(self, losses: np.ndarray) -> np.ndarray:
        """The head whose outputs are logits, for the `left_out_losses` of all clients."""
        penalty, scale = least_loss(losses)
        return self.head(penalty) * scale * self.total.mass.sum() / self.total.length

    def whitening(self, penalty: float) -> np.ndarray:
        """The squared length of a row times this is its leverage."""
        return self._vectors / np.sqrt(self._values + penalty)

    def left_out(
        self, rows: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray, penalties: Iterable[float]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each penalty, the outputs and leverages of these training rows under a head without their own group."""
        turned, wanted = rows @ self._vectors, labels[:, None] == np.arange(self._targets.shape[1])
        order = np.argsort(groups, kind="stable")
        together = np.split(order, np.flatnonzero(groups[order][1:] != groups[order][:-1]) + 1)
        blocks = [
            part for each in together if len(each) > 1 for part in np.array_split(each, -(-len(each) // _LARGEST_GROUP))
        ]
        for penalty in penalties:
            solved = turned / (self._values + penalty)
            residuals, leverages = wanted - solved @ self._targets, np.einsum("ij,ij->i", solved, turned)
            remaining = np.maximum(1 - weights * leverages, 1e-12)
            errors, leverages = residuals / remaining[:, None], leverages / remaining
            for block in blocks:
                hat = solved[block] @ turned[block].T
                inverse = np.linalg.inv((1 + 1e-12) * np.eye(len(block)) - hat * weights[block])
                errors[block], leverages[block] = inverse @ residuals[block], np.einsum("ij,ji->i", inverse, hat)
            yield wanted - errors, leverages

    def left_out_losses(
        self, features: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> np.ndarray:
        """A row for each penalty, and a column for each scale."""
        rows, lengths = at_unit_length(features)
        images = float(self.total.mass.sum())
        relative = lengths[:, None] * images / self.total.length
        outputs = self.left_out(rows, labels, weights, groups, PENALTIES)
        return np.stack([losses_by_scale(each * relative, labels, weights, images) for each, _ in outputs])


def least_loss(losses: np.ndarray) -> tuple[float, float]:
    """The penalty and the scale."""
    penalty, scale = np.unravel_index(losses.argmin(), losses.shape)
    return float(PENALTIES[penalty]), float(SCALES[scale])


def losses_by_scale(outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray, images: float) -> np.ndarray:
    """The summed cross-entropy. As in Platt's scaling the targets doubt by one image, which keeps the scale finite."""
    losses, doubt = np.zeros(len(SCALES)), 1 / (images + 2)
    for start in range(0, len(labels), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        own = outputs[part]
        aimed_at = (1 - doubt) * own[np.arange(len(own)), labels[part]] + doubt * own.mean(axis=1)
        losses += (logsumexp(SCALES[:, None, None] * own, axis=2) - SCALES[:, None] * aimed_at) @ weights[part]
    return losses
