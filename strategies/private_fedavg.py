"""DP-FedAvg, from "Learning Differentially Private Recurrent Language Models" (McMahan et al.).

    w += (sum over a Poisson sample of clip(w_i - w) + N(0, (noise * clip)^2)) / expected sample size

Neither the noise nor the divisor depends on who answers, so a dropout costs accuracy and no privacy.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from fedflower.base.errors import InputError
from fedflower.base.seeds import secret_generator

from .aggregators import Mean
from .arrays import Model
from .fedavg import FedAvg
from .result import Update
from .traits import Setup


class PrivateFedAvg(FedAvg):
    """`dp-level = client` puts it in FedAvg's place. Only the trained weights ever change, so no others can leak."""

    name, label = FedAvg.name, FedAvg.label
    _transient = FedAvg._transient | {"noise_multiplier"}

    clip = 1.0
    noise_multiplier = 0.0
    """Set it before the first round."""

    @classmethod
    def check(cls, config: Any) -> None:
        if config.strategy != FedAvg.name:
            raise InputError(
                f"dp-level = client needs the trusted server of strategy = {FedAvg.name}. "
                "dp-level = image works under every strategy."
            )
        if config.aggregator != Mean.name or config.weighting != "uniform":
            raise InputError("dp-level = client gives each client the same say. Leave out aggregator and weighting.")

    @classmethod
    def from_config(cls, config: Any, setup: Setup) -> Self:
        strategy = super().from_config(config, setup)
        strategy.clip = config.dp_clip
        return strategy

    def select(self, server_round: int) -> list[int]:
        draws = secret_generator().random(self.fleet.num_clients)
        return np.flatnonzero(draws < self.sample_size / self.fleet.num_clients).tolist()

    def clipped_sum(self, models: Iterable[Model], start: Model) -> np.ndarray:
        origin = self._trained_weights(start)
        total = np.zeros_like(origin)
        for model in models:
            change = self._trained_weights(model) - origin
            total += change * min(1.0, self.clip / (float(np.sqrt(np.square(change).sum())) + 1e-12))
        return total

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        if self.noise_multiplier <= 0:
            raise ValueError("noise_multiplier must be above 0")
        start = self.global_model()
        total = self.clipped_sum((update.model for update in updates), start)
        total += self.noise_multiplier * self.clip * secret_generator().standard_normal(len(total))
        moved, done = self._trained_weights(start) + total / self.sample_size, 0
        weights = start[self.structure.array].copy()
        for span in self.structure.trained:
            weights[span], done = moved[done : done + span.stop - span.start], done + span.stop - span.start
        return self.next_model(start | {self.structure.array: weights})

    def _trained_weights(self, model: Model) -> np.ndarray:
        return np.concatenate([model[self.structure.array][span] for span in self.structure.trained], dtype=np.float64)
