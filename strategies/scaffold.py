"""SCAFFOLD, from "Stochastic Controlled Averaging for Federated Learning" (Karimireddy et al.), with its option II.

    y_i = train(x) with c - c_i added to every gradient      c_i += (x - y_i) / (sum of learning rates) - c

The server's c stays the mean of all c_i. A client sends c plus the change of its c_i, so a codec sees that change.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from fedflower.base.errors import InputError

from .aggregators import Mean
from .arrays import Model, float_zeros, part_of, with_part
from .fedavg import FedAvg
from .result import Update
from .turn import Turn, require_plain_sgd

CONTROL = "control"


class ScaffoldTurn(Turn):
    stored_models = 1

    def correction(self) -> Model:
        return {name: control - self.state.get(name, 0) for name, control in part_of(self.received, CONTROL).items()}

    def finish(self, trained: Model, rate_sum: float) -> Model:
        if not rate_sum:
            return trained
        sent = {}
        for name, control in part_of(self.received, CONTROL).items():
            sent[name] = (self.received[name] - trained[name]) / rate_sum
            self.state[name] = self.state.get(name, 0) + sent[name] - control
        return with_part(trained, CONTROL, sent)


class Scaffold(FedAvg):
    name, label = "scaffold", "SCAFFOLD"
    exact_on_fast_path = True
    client_turn = ScaffoldTurn
    config_keys = tuple(key for key in FedAvg.config_keys or () if key != "weighting")
    stored_as: ClassVar[Mapping[str, str]] = {"without_images": "without_images"}
    _transient = FedAvg._transient | {"_trained", "_empty"}

    without_images: frozenset[int] = frozenset()
    """These clients never have a control variate, so they do not count in the mean."""

    @classmethod
    def check(cls, config: Any) -> None:
        require_plain_sgd(cls.label, config)
        if config.aggregator != Mean.name:
            raise InputError(f"{cls.label}'s control variate must be the mean of the clients'. Set aggregator = mean.")
        if config.weighting != "uniform":
            raise InputError(f"{cls.label}'s control variate is a uniform mean. Set weighting = uniform.")

    def further_parts(self, model: Model) -> dict[str, Model]:
        return {CONTROL: float_zeros(model)}

    def reply_weight(self, update: Update) -> float:
        (self._trained if update.examples else self._empty).add(update.client)
        return float(update.examples > 0)

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        self._trained: set[int] = set()
        self._empty = set(self.without_images)
        return super().combine(server_round, updates)

    def next_model(self, aggregate: Model) -> Model:
        before, now = (self.fleet.num_clients - len(clients) for clients in (self.without_images, self._empty))
        self.without_images, sent = frozenset(self._empty), part_of(aggregate, CONTROL)
        controls = {
            name: np.asarray((before * control + len(self._trained) * (sent[name] - control)) / now)
            for name, control in part_of(self.global_model(), CONTROL).items()
        }
        return with_part(super().next_model(aggregate), CONTROL, controls)
