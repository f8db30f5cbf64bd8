"""Summaries over seeds, and smoothing over rounds."""

import statistics
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Spread:
    """One quantity, with a value per seed."""

    values: tuple[float, ...]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation, which one seed does not have."""
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def low(self) -> float:
        return min(self.values)

    @property
    def high(self) -> float:
        return max(self.values)


@dataclass(frozen=True)
class Interval:
    """A mean difference, and the range in which the true one lies. One seed gives no range."""

    mean: float
    low: float | None = None
    high: float | None = None


def hann_smoothed(rounds: np.ndarray, values: np.ndarray, window: int) -> np.ndarray:
    """A mean over `window` rounds with Hann weights, renormalised at the ends and around rounds without a value."""
    if window <= 1:
        return values
    places = rounds - rounds[0]
    reach = min(window // 2, int(places[-1]))
    weights = np.cos(np.pi * np.arange(-reach, reach + 1) / (window + 1)) ** 2
    filled, present = np.zeros((2, places[-1] + 1))
    filled[places], present[places] = values, 1
    return np.convolve(filled, weights)[places + reach] / np.convolve(present, weights)[places + reach]
