"""K-GT, from "Decentralized Gradient Tracking with Local Steps" (Liu, Lin, Koloskova and Stich).

    x_i = sum_j a_ij y_j      c_i = sum_j a_ij Z_j - Z_i      y_i = train(x_i) with c_i added to every gradient
    Z_i += (x_i - y_i) / (sum of learning rates)

The paper sends each round's term of Z and keeps a running c_i, which is the same while nobody fails. With the running
sum as the message, the corrections add up to 0 again after a missed round, so a dropout leaves no lasting bias.
"""

from typing import Any, Self

from fedflower.base.errors import InputError

from .aggregators import Mean
from .arrays import Model, float_zeros, part_of, with_part
from .gossip import Gossip
from .traits import Setup
from .turn import Turn, require_plain_sgd

TRACKER = "tracker"


class TrackingTurn(Turn):
    stored_models = 1

    def correction(self) -> Model:
        return {name: mixed - self.state.get(name, 0) for name, mixed in part_of(self.received, TRACKER).items()}

    def finish(self, trained: Model, rate_sum: float) -> Model:
        for name, correction in self.correction().items():
            # A client that took no step has a gradient of 0, and must still pass on what its neighbours track.
            step = (self.received[name] - trained[name]) / rate_sum if rate_sum else correction
            self.state[name] = self.state.get(name, 0) + step
        return with_part(trained, TRACKER, self.state)


class GradientTracking(Gossip):
    name, label = "gradient-tracking", "K-GT"
    exact_on_fast_path = True
    config_keys = ()
    client_turn = TrackingTurn

    @classmethod
    def check(cls, config: Any) -> None:
        require_plain_sgd("Gradient tracking", config)
        if config.aggregator != Mean.name:
            raise InputError("Gradient tracking needs corrections that add up to 0, so it needs aggregator = mean.")

    @classmethod
    def from_config(cls, config: Any, setup: Setup) -> Self:
        if setup.topology and setup.topology.period > 1:
            raise InputError(f"Gradient tracking needs a fixed graph, and {config.topology} changes in each step.")
        return super().from_config(config, setup)

    def further_parts(self, model: Model) -> dict[str, Model]:
        return {TRACKER: float_zeros(model)}
