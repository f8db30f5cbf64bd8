"""Krum: take the model that lies closest to its n - f - 2 nearest others. Multi-Krum averages several.

From "Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent" (Blanchard et al.).
"""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from fedflower.base.errors import InputError

from ..arrays import Model, is_float, without_parts
from ..model_stack import Models
from .base import UnweightedAggregator, faulty_count


class Krum(UnweightedAggregator):
    name, label = "krum", "Krum"
    exact_on_fast_path = True

    def __init__(self, faulty_share: float = 0.2, kept: int = 1) -> None:
        self.faulty_share, self.kept = faulty_share, kept

    @classmethod
    def from_config(cls, config: Any) -> Self:
        return cls(config.krum_faulty_share, config.krum_kept).in_run_of(config)

    @classmethod
    def check_count(cls, config: Any, models: int, cause: str) -> None:
        super().check_count(config, models, cause)
        if (config.krum_kept or models - faulty_count(config.krum_faulty_share, models)) >= models:
            raise InputError(
                f"krum-kept = {config.krum_kept} with krum-faulty-share = {config.krum_faulty_share:g} keeps all of "
                f"{models} models, which is their mean. Set krum-kept between 1 and {models - 1}."
            )

    def aggregate(self, models: Models) -> Model:
        faulty = faulty_count(self.faulty_share, len(models))
        nearest = np.sort(squared_distances(models))[:, 1 : 1 + max(1, len(models) - faulty - 2)]
        chosen = np.sort(np.argsort(nearest.sum(axis=1), kind="stable")[: self.kept or len(models) - faulty])
        return replace(
            models, clients=models.clients[chosen], weights=np.full(len(chosen), 1 / len(chosen))
        ).weighted_sum()


def squared_distances(models: Models) -> np.ndarray:
    """Between all pairs, from one pass. The models are taken relative to the reference, so that few digits cancel."""
    reference = {name: array for name, array in without_parts(models.reference).items() if is_float(array)}
    products = np.zeros((len(models), len(models)))
    for name, span, values in models.blocks(list(reference)):
        centred = np.subtract(values, reference[name].reshape(-1)[span], dtype=np.float64)
        products += centred @ centred.T
    lengths = products.diagonal()
    return lengths[:, None] + lengths - 2 * products
