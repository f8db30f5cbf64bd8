"""The median and the trimmed mean of each weight.

From "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates" (Yin, Chen, Ramchandran and Bartlett).
Both commute with scaling, by a negative factor too, so dormant weights stay exact.
"""

from typing import Any, Self

import numpy as np

from fedflower.base.errors import InputError

from .base import UnweightedAggregator, faulty_count


class Median(UnweightedAggregator):
    name, label = "median", "median"
    exact_on_fast_path = True

    def combine(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return _middle_mean(values, (len(values) - 1) // 2)


class TrimmedMean(UnweightedAggregator):
    name, label = "trimmed-mean", "trimmed mean"
    exact_on_fast_path = True

    def __init__(self, share: float = 0.2) -> None:
        self.share = share

    @classmethod
    def from_config(cls, config: Any) -> Self:
        return cls(config.trimmed_mean_share).in_run_of(config)

    @classmethod
    def check_count(cls, config: Any, models: int, cause: str) -> None:
        super().check_count(config, models, cause)
        if not config.trimmed_mean_share:
            raise InputError("trimmed-mean-share = 0 cuts nothing. Raise it, or set aggregator = mean.")

    def combine(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return _middle_mean(values, faulty_count(self.share, len(values)))


def _middle_mean(values: np.ndarray, cut: int) -> np.ndarray:
    # numpy sorts contiguous rows with vector instructions, which beats a partition along the first axis.
    ordered = np.ascontiguousarray(values.T)
    ordered.sort()
    return ordered[:, cut : len(values) - cut].mean(axis=1, dtype=np.float64)
