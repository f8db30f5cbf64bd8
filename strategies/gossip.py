"""Gossip (DFedAvg). The server only relays: each client mixes its neighbours' models, then trains.

    x_i = sum_j a_ij w_j(t-1)        w_i(t) = train(x_i)

A ClientApp gets x_i from `starting_model(message.content)`. The mean model is for evaluation, and is never sent
back for training.

A client that misses a round keeps its last model. In the next round its neighbours leave that stale model out and
add its weight to their own, so every row still sums to 1.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from .arrays import Average, Model, squared_distance
from .base import RoundStrategy
from .exchange import Traffic, Update
from .fleet import Fleet
from .messages import Mixture, pack_mixtures


class Graph(Protocol):
    """What gossip needs of a topology; `fedflower.topologies` builds them."""

    @property
    def num_clients(self) -> int: ...

    def row(self, client: int, server_round: int) -> Mixture: ...

    def step_degrees(self, server_round: int) -> np.ndarray: ...


class Gossip(RoundStrategy):
    name, label = "gossip", "Gossip"
    uses_graph = True

    def __init__(self, topology: Graph, fleet: Fleet | None = None) -> None:
        super().__init__(fleet or topology.num_clients)
        if topology.num_clients != self.fleet.num_clients:
            raise ValueError(f"The graph has {topology.num_clients} nodes, for {self.fleet.num_clients} clients.")
        self.topology = topology
        self._stale = np.zeros(topology.num_clients, dtype=bool)

    def adopts(self, server_round: int, arrays: ArrayRecord) -> bool:
        return server_round == 1

    def begin(self, model: Model) -> None:
        super().begin(model)
        self._stale[:] = False

    def payload(self, server_round: int, clients: list[int]) -> RecordDict:
        if self._all_alike:
            return super().payload(server_round, clients)
        mixtures = [self._mixture(client, server_round) for client in clients]
        return pack_mixtures(mixtures, self.store.current, self.fleet.shares_disk)

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        generation = self.store.open_generation(server_round, self.layout)
        average, origin, spread = Average(), None, 0.0
        for update in updates:
            generation.write(update.client, update.model)
            average.add(update.model)
            # Distances to the first model give those to the mean in one pass, with no loss of precision.
            origin = origin or {name: array.copy() for name, array in update.model.items()}
            spread += squared_distance(update.model, origin)
        self.training.check_quorum()
        if origin is None:
            return None
        self._stale[:] = False
        for client in self.training.failures:
            self._stale[client] = True
            generation.write(client, self.store.current.read(0 if self._all_alike else client))
        self.store.advance(generation)
        mean = average.result()
        self.extra_metrics["consensus_distance"] = max(0.0, spread / average.weight - squared_distance(mean, origin))
        return mean

    def traffic(self) -> Traffic:
        received = self.topology.step_degrees(self.training.server_round)[self.training.answered] * self.layout.nbytes
        total = int(received.sum())
        return Traffic(2 * total // max(1, len(received)), 2 * int(received.max(initial=0)), 0, total)

    def snapshot(self) -> dict[str, Any]:
        return {**super().snapshot(), "stale": np.flatnonzero(self._stale).tolist()}

    def restored_model(self, snapshot: dict[str, Any]) -> Model:
        self._stale[:] = False
        self._stale[snapshot["stale"]] = True
        average = Average()
        for client in [0] if self._all_alike else np.flatnonzero(~self._stale).tolist():
            average.add(self.store.current.read(client))
        return average.result()

    @property
    def _all_alike(self) -> bool:
        """Until a round has finished, the store holds the first model once, not once per client."""
        return len(self.store.current.checksums) == 1

    def _mixture(self, client: int, server_round: int) -> Mixture:
        sources, weights = self.topology.row(client, server_round)
        left_out = self._stale[sources] & (sources != client)
        if not left_out.any():
            return sources, weights
        # As an entry of its own, so that workers can still share the sum of the others.
        return np.append(sources[~left_out], client), np.append(weights[~left_out], weights[left_out].sum())
