"""What a client tells of its images: A = sum w z z^T and B = sum w z y^T, with z a feature at unit length.

From "Accelerating Heterogeneous Federated Learning with Closed-form Classifiers" (Fanì et al.). The head has no bias,
so a feature's length cannot change its class, and the stock model, which does not scale features, answers alike.
"""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np

from fedflower.base.errors import InputError
from fedflower.base.seeds import secret_generator

MOST_BYTES = 128 * 10**6
_GRAM_WEIGHT = 0.5  # in a private release, since the head suffers less from noise in A than in B
_SENSITIVITY = math.hypot(1, _GRAM_WEIGHT)
_ROWS_AT_ONCE = 4096


def at_unit_length(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows in float64, and their former lengths."""
    lengths = np.linalg.norm(rows := features.astype(np.float64), axis=1)
    return rows / np.where(lengths > 0, lengths, 1)[:, None], lengths


def balancing_weights(counts: np.ndarray) -> np.ndarray:
    """They give every class the same total, and the images a mean weight of 1."""
    return counts.sum() / max(1, np.count_nonzero(counts)) / np.maximum(counts, 1)


def sums_bytes(width: int, classes: int) -> int:
    return 8 * (width * (width + 1) // 2 + width * classes + classes + 1)


def check_size(width: int, classes: int, model: str) -> None:
    if (size := sums_bytes(width, classes)) > MOST_BYTES:
        raise InputError(
            f"model = {model} has {width:,} features and {classes:,} classes, so each client's sums would take "
            f"{size // 10**6:,} MB, and the limit is {MOST_BYTES // 10**6} MB. Choose a narrower model, or train its "
            "head with strategy = fedavg and train-only = head."
        )


@dataclass(frozen=True)
class Sums:
    gram: np.ndarray
    targets: np.ndarray
    mass: np.ndarray
    """Each class's number of images, times its weight."""
    length: float
    """The weighted sum of the features' lengths."""

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, class_weights: np.ndarray) -> Self:
        width, classes = features.shape[1], len(class_weights)
        gram, targets, length = np.zeros((width, width)), np.zeros((classes, width)), 0.0
        for start in range(0, len(labels), _ROWS_AT_ONCE):
            own = labels[start : start + _ROWS_AT_ONCE]
            rows, lengths = at_unit_length(features[start : start + _ROWS_AT_ONCE])
            weighted = rows * class_weights[own, None]
            gram += weighted.T @ rows
            np.add.at(targets, own, weighted)
            length += float(lengths @ class_weights[own])
        return cls(gram, targets.T, np.bincount(labels, minlength=classes) * class_weights, length)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        width = len(arrays["targets"])
        gram = np.zeros((width, width))
        gram[np.triu_indices(width)] = arrays["gram"]
        return cls(gram + np.triu(gram, 1).T, arrays["targets"], arrays["mass"], float(arrays["length"][0]))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """A is symmetric, so half of it travels. The arrays of several clients can be added."""
        gram, targets = self.gram[np.triu_indices(len(self.gram))], np.ascontiguousarray(self.targets)
        return {"gram": gram, "targets": targets, "mass": self.mass, "length": np.array([self.length])}

    def without(self, part: Self) -> Self:
        return type(self)(*(mine - theirs for mine, theirs in zip(astuple(self), astuple(part), strict=True)))

    def noised(self, noise_multiplier: float) -> Self:
        """One release of the Gaussian mechanism, for weights of 1. Nothing is told of counts or lengths.

        An image adds a matrix of Frobenius norm 1 to each sum. A's two halves are one number, which so counts twice.
        """
        if noise_multiplier <= 0:
            raise InputError("the server has asked for private sums without noise")
        rng, deviation = secret_generator(), noise_multiplier * _SENSITIVITY
        noise = rng.normal(0, deviation / _GRAM_WEIGHT, self.gram.shape)
        targets = self.targets + rng.normal(0, deviation, self.targets.shape)
        return type(self)(self.gram + (noise + noise.T) / 2, targets, 0 * self.mass, 0.0)


def largest_noise_eigenvalue(noise_multipliers: list[float], width: int) -> float:
    """How far the noise in the total of these clients' sums reaches into A's spectrum, by Wigner's semicircle."""
    off_diagonal = math.hypot(*noise_multipliers) * _SENSITIVITY / _GRAM_WEIGHT / math.sqrt(2)
    return 2 * off_diagonal * math.sqrt(width)
