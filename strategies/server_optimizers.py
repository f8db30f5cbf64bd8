"""Treat the step from the server's model to the aggregate as a gradient.

FedAvgM is from "Measuring the Effects of Non-Identical Data Distribution for Federated Visual Classification" (Hsu, Qi
and Brown), and the adaptive ones from "Adaptive Federated Optimization" (Reddi et al.). Each follows Flower's strategy
of the same name: the second moment starts at 0, and FedAdam corrects its bias.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from .arrays import Model, is_float, without_parts
from .part import Configurable


class ServerOptimizer(Configurable):
    """Left as it is, it takes `learning_rate` times the step. Its attributes are checkpointed."""

    name, label = "none", ""
    exact_on_fast_path = True
    usual_learning_rate = 1.0
    stored_as: ClassVar[Mapping[str, str]] = {"first": "first", "second": "second", "steps": "steps"}

    def __init__(
        self, learning_rate: float = 0.0, momentum: float = 0.9, beta2: float = 0.99, tau: float = 1e-3
    ) -> None:
        self.learning_rate = learning_rate or self.usual_learning_rate
        self.momentum, self.beta2, self.tau = momentum, beta2, tau
        self.first: Model = {}
        self.second: Model = {}
        self.steps = 0

    @classmethod
    def from_config(cls, config: Any) -> Self:
        return cls(config.server_learning_rate, config.server_momentum, config.server_beta2, config.server_tau)

    @property
    def is_idle(self) -> bool:
        return self.name == ServerOptimizer.name and self.learning_rate == 1

    def direction(self, name: str, change: np.ndarray) -> np.ndarray:
        """The move of the array `name`, before the learning rate, when the aggregate differs from it by `change`."""
        return change

    def plain_positions(self, name: str) -> np.ndarray | slice:
        """The positions that simply take the aggregate's values."""
        return self.structure.statistics_in(name)

    def step(self, current: Model, aggregate: Model) -> Model:
        self.steps += 1
        stepped = dict(aggregate)
        for name, array in without_parts(aggregate).items():
            if is_float(array):
                moved = np.array(current[name] + self.learning_rate * self.direction(name, array - current[name]))
                plain = self.plain_positions(name)
                moved.reshape(-1)[plain] = array.reshape(-1)[plain]
                stepped[name] = moved
        return stepped


class Momentum(ServerOptimizer):
    name, label = "momentum", "FedAvgM"
    exact_on_fast_path = True

    def direction(self, name: str, change: np.ndarray) -> np.ndarray:
        self.first[name] = self.momentum * self.first.get(name, 0) + change
        return self.first[name]


class Adagrad(ServerOptimizer):
    """The adaptive rules leave dormant weights out: no image reaches those, so no output depends on them."""

    name, label = "adagrad", "FedAdagrad"
    exact_on_fast_path = skips_dormant = True
    usual_learning_rate = 0.01

    def plain_positions(self, name: str) -> np.ndarray | slice:
        return self.structure.untrained_in(name)

    def direction(self, name: str, change: np.ndarray) -> np.ndarray:
        self.second[name] = self.second.get(name, 0) + change**2
        return change / (np.sqrt(self.second[name]) + self.tau)


class Yogi(Adagrad):
    name, label = "yogi", "FedYogi"
    exact_on_fast_path = True

    def next_second_moment(self, second: np.ndarray | int, square: np.ndarray) -> np.ndarray:
        return second - (1 - self.beta2) * square * np.sign(second - square)

    def direction(self, name: str, change: np.ndarray) -> np.ndarray:
        self.first[name] = self.momentum * self.first.get(name, 0) + (1 - self.momentum) * change
        self.second[name] = self.next_second_moment(self.second.get(name, 0), change**2)
        return self.first[name] / (np.sqrt(self.second[name]) + self.tau)


class Adam(Yogi):
    name, label = "adam", "FedAdam"
    exact_on_fast_path = True

    def next_second_moment(self, second: np.ndarray | int, square: np.ndarray) -> np.ndarray:
        return self.beta2 * second + (1 - self.beta2) * square

    def direction(self, name: str, change: np.ndarray) -> np.ndarray:
        correction = math.sqrt(1 - self.beta2 ** (self.steps + 1)) / (1 - self.momentum ** (self.steps + 1))
        return correction * super().direction(name, change)


SERVER_OPTIMIZERS = {kind.name: kind for kind in (ServerOptimizer, Momentum, Adam, Yogi, Adagrad)}
