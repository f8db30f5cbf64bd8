"""How often each class was taken for each. Every score of a classifier, apart from its loss, follows from that."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

IMBALANCE = 2
"""Classes are imbalanced where the commonest has at least this many times the images of the rarest."""
ENOUGH_IMAGES = 20
"""A class with so many images has its full weight in capped balanced accuracy."""


def is_imbalanced(images_per_class: Iterable[float]) -> bool:
    present = [count for count in images_per_class if count]
    return bool(present) and bool(max(present) >= IMBALANCE * min(present))


@dataclass(frozen=True)
class Tally:
    counts: Counter[tuple[int, int]] = field(default_factory=Counter)
    """By (true class, predicted class). It is sparse, since a thousand classes would make a million cells."""
    loss_sum: float = 0.0

    @classmethod
    def of(cls, labels: np.ndarray, predicted: np.ndarray, loss_sum: float = 0.0) -> Self:
        return cls(Counter(zip(labels.tolist(), predicted.tolist(), strict=True)), loss_sum)

    @classmethod
    def joined(cls, tallies: Iterable["Tally"]) -> Self:
        counts, loss_sum = Counter[tuple[int, int]](), 0.0
        for tally in tallies:
            counts.update(tally.counts)
            loss_sum += tally.loss_sum
        return cls(counts, loss_sum)

    @cached_property
    def support(self) -> Counter[int]:
        """The images of each class that has any."""
        return self._sums(0)

    @property
    def images(self) -> int:
        return self.counts.total()

    @property
    def loss(self) -> float:
        return self.loss_sum / self.images

    @property
    def accuracy(self) -> float:
        return sum(self.counts[label, label] for label in self.support) / self.images

    @cached_property
    def recalls(self) -> dict[int, float]:
        return {label: self.counts[label, label] / images for label, images in sorted(self.support.items())}

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that have images."""
        return sum(self.recalls.values()) / len(self.recalls)

    @property
    def capped_balanced_accuracy(self) -> float:
        """Balanced accuracy in which a small class counts by its images, so that no single image can decide."""
        weights = {label: min(images, ENOUGH_IMAGES) for label, images in self.support.items()}
        return sum(weights[label] * recall for label, recall in self.recalls.items()) / sum(weights.values())

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that have images or were predicted."""
        both = self.support + self._sums(1)
        return sum(2 * self.counts[label, label] / both[label] for label in sorted(both)) / len(both)

    @property
    def is_imbalanced(self) -> bool:
        return is_imbalanced(self.support.values())

    def majority(self, metric: str) -> float:
        """The score of always guessing the commonest class."""
        return 1 / len(self.support) if metric == "balanced_accuracy" else max(self.support.values()) / self.images

    def matrix(self, classes: int) -> np.ndarray:
        """A row per true class."""
        matrix = np.zeros((classes, classes), dtype=np.int64)
        for cell, count in self.counts.items():
            matrix[cell] = count
        return matrix

    def to_json(self) -> list[list[int]]:
        return [[*cell, count] for cell, count in sorted(self.counts.items())]

    @classmethod
    def from_json(cls, cells: Iterable[Any]) -> Self:
        return cls(Counter({(label, predicted): count for label, predicted, count in cells}))

    def to_metrics(self, prefix: str) -> dict[str, float]:
        """The tally as single numbers, which is what a reply carries."""
        cells = {f"{prefix}{label}.{predicted}": float(count) for (label, predicted), count in self.counts.items()}
        return cells | {f"{prefix}loss": self.loss_sum}

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, float], prefix: str, classes: int) -> Self:
        counts = Counter[tuple[int, int]]()
        for name, count in metrics.items():
            label, _, predicted = name.removeprefix(prefix).partition(".")
            is_cell = name.startswith(prefix) and label.isdecimal() and predicted.isdecimal()
            if is_cell and max(int(label), int(predicted)) < classes and count >= 1:
                counts[int(label), int(predicted)] = int(count)
        return cls(counts, metrics.get(f"{prefix}loss", 0.0))

    def _sums(self, axis: int) -> Counter[int]:
        sums = Counter[int]()
        for cell, count in self.counts.items():
            sums[cell[axis]] += count
        return sums
