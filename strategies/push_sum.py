"""Push-sum, from "Stochastic Gradient Push for Distributed Deep Learning" (Assran, Loizou, Ballas and Rabbat).

A link may lead one way only. Each client splits its mass u evenly among itself and those who hear it, by p_ij:

    u_i = sum_j p_ij u_j      z_i = sum_j p_ij u_j z_j / u_i      z_i += (train(z_i) - z_i) / u_i

The paper sends u z and u. Sending z and u is the same, and keeps every stored model a usable one. Running
statistics are not divided by u, and the evaluated model is the uniform mean of the z_i.
"""

from typing import Any, Self

import numpy as np

from fedflower.base.errors import InputError

from .aggregators import Mean
from .arrays import Model, is_float, without_parts
from .codecs import NoCompression
from .gossip import Gossip
from .traits import Setup
from .transport.messages import Mixture
from .turn import Turn

MASS = "mass/value"


class PushTurn(Turn):
    def start(self) -> Model:
        models = self.neighbours()
        ((_, _, masses),) = models.blocks([MASS])
        shares = models.weights * masses[:, 0]
        self.mixed = models.weighted_sum(shares / shares.sum()) | {MASS: np.array([shares.sum()])}
        return self.mixed

    def finish(self, trained: Model, rate_sum: float) -> Model:
        sent, mass = dict(trained), float(self.mixed[MASS][0])
        for name, array in without_parts(trained).items():
            if is_float(array):
                sent[name] = np.array(self.mixed[name] + (array - self.mixed[name]) / mass)
                statistics = self.structure.statistics_in(name)
                sent[name].reshape(-1)[statistics] = array.reshape(-1)[statistics]
        return sent


class PushSum(Gossip):
    """It takes only the links from its graph, and none of the weights."""

    name, label = "push-sum", "SGP"
    exact_on_fast_path = directed = True
    config_keys = ()
    client_turn = PushTurn
    _transient = Gossip._transient | {"_listeners"}
    _listeners: tuple[int, np.ndarray] = 0, np.zeros(0)

    @classmethod
    def check(cls, config: Any) -> None:
        if (config.aggregator, config.compression) != (Mean.name, NoCompression.name):
            raise InputError(
                "Push-sum weighs each neighbour's whole model by its mass, so it needs aggregator = mean and "
                "compression = none."
            )

    @classmethod
    def from_config(cls, config: Any, setup: Setup) -> Self:
        if config.gossip_steps > 1:
            raise InputError("Push-sum takes one mixing step per round. Set gossip-steps = 1.")
        return super().from_config(config, setup)

    def further_parts(self, model: Model) -> dict[str, Model]:
        return {"mass": {"value": np.ones(1)}}

    def mixing_row(self, client: int, server_round: int) -> Mixture:
        sources = self._heard_by(client, server_round)
        shares = 1 / self._listener_counts(server_round)[sources]
        left_out = self.is_left_out(sources) & (sources != client)
        if not left_out.any():
            return sources, shares
        # A missing neighbour's mass still arrives, with the client's own model, so that the total does not drain away.
        mass = sum(
            share * self._mass(source) for source, share in zip(sources[left_out], shares[left_out], strict=True)
        )
        return np.append(sources[~left_out], client), np.append(shares[~left_out], mass / self._mass(client))

    def _heard_by(self, client: int, server_round: int) -> np.ndarray:
        return np.union1d(self.topology.row(client, server_round)[0], [client])

    def _listener_counts(self, server_round: int) -> np.ndarray:
        if not self._listeners[0] or (self.topology.period > 1 and self._listeners[0] != server_round):
            heard = [self._heard_by(client, server_round) for client in range(self.fleet.num_clients)]
            self._listeners = server_round, np.bincount(np.concatenate(heard))
        return self._listeners[1]

    def _mass(self, client: int) -> float:
        with self.store.block_reader() as read:
            read(int(client), MASS, 0, mass := np.empty(1))
        return float(mass[0])
