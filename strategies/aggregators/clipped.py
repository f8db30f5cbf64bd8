"""Centred clipping: v += sum_j a_j (w_j - v) min(1, radius / |w_j - v|), three times, from the reference model.

From "Learning from History for Byzantine Robust Optimization" (Karimireddy, He and Jaggi). The paper clips gradients
with momentum around the last aggregate. Here models are clipped, around the model of whoever aggregates.
"""

from typing import Any, Self

import numpy as np

from ..arrays import Average, Model, squared_distance, without_parts
from ..model_stack import Models
from .base import RobustAggregator

_ITERATIONS = 3


class CentredClipping(RobustAggregator):
    name, label = "clipped", "centred clipping"
    exact_on_fast_path = True

    def __init__(self, radius: float = 0.0) -> None:
        """A radius of 0 takes the median distance from the centre, in each iteration."""
        self.radius = radius

    @classmethod
    def from_config(cls, config: Any) -> Self:
        return cls(config.clipped_radius).in_run_of(config)

    def aggregate(self, models: Models) -> Model:
        centre = models.reference
        for _ in range(_ITERATIONS):
            distances = np.sqrt([squared_distance(without_parts(centre), model) for model in models])
            radius = self.radius or np.median(distances)
            shares = models.weights * np.divide(radius, distances, out=np.ones(len(models)), where=distances > radius)
            average = Average()
            average.add(centre, max(0.0, 1 - shares.sum()))
            for model, share in zip(models, shares.tolist(), strict=True):
                average.add(model, share)
            centre = average.result()
        return centre
