"""Gossip (DFedAvg). The server only relays: each client mixes its neighbours' models, then trains.

    x_i = sum_j a_ij w_j(t-1)        w_i(t) = train(x_i)

A ClientApp gets x_i from `starting_model(message.content)`. The mean model is for evaluation, and is never sent
back for training.

A client that misses a round keeps its last model. In the next round its neighbours leave that stale model out and
add its weight to their own, so every row still sums to 1.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from fedflower.base.errors import InputError, RunError

from .aggregators import Mean
from .arrays import Average, Layout, Model
from .base import RoundStrategy
from .codecs import NoCompression
from .consensus import Consensus
from .fleet import Fleet
from .graph import Graph
from .result import Update
from .traits import Setup
from .transport.messages import Mixture, pack_mixtures

# With a codec, leaving a neighbour out costs a resynchronisation, so a short absence is sat out.
_PATIENCE_WITH_CODEC = 3


class Gossip(RoundStrategy):
    """DFedAvg, from "Decentralized Federated Averaging" (Sun, Li and Wang). `mixing_row` gives the weights."""

    name, label = "gossip", "DFedAvg"
    uses_graph = stores_each_client = exact_on_fast_path = True
    config_keys: ClassVar[tuple[str, ...] | None] = ()
    stored_as: ClassVar[Mapping[str, str]] = {"_rounds_missed": "_rounds_missed"}

    def __init__(self, topology: Graph, fleet: Fleet | None = None) -> None:
        super().__init__(fleet or topology.num_clients)
        if topology.num_clients != self.fleet.num_clients:
            raise ValueError(f"The graph has {topology.num_clients} nodes, for {self.fleet.num_clients} clients.")
        if getattr(topology, "directed", False) and not self.directed:
            raise ValueError("The rows of a directed graph do not sum to 1, so only push-sum can mix over it.")
        self.topology = topology
        self._rounds_missed: dict[int, int] = {}
        """For the clients that missed the last round, how many they have missed in a row."""

    @classmethod
    def usual_name(cls, settings: Mapping[str, Any]) -> tuple[str, tuple[str, ...]]:
        if cls.name != Gossip.name:
            return super().usual_name(settings)
        if settings["local-rule"] == "sam":
            return "DFedSAM-MGS" if settings.get("gossip-steps", 1) > 1 else "DFedSAM", ("local-rule",)
        if settings["local-steps"] == 1:
            return "D-PSGD", ("local-steps",)
        return "DFedAvgM" if settings.get("momentum") else "DFedAvg", ()

    @classmethod
    def check(cls, config: Any) -> None:
        if config.compression != NoCompression.name and config.aggregator != Mean.name:
            raise InputError(
                f"Under gossip, aggregator = {config.aggregator} needs each neighbour's model, and with compression a "
                "client keeps only their sum. Choose one of the two."
            )
        if not cls.client_turn.sends_parts:
            raise InputError("Under gossip, neighbours get just what a client sends, so `sends_parts` must be True.")
        if config.gossip_steps > 1 and config.aggregator != Mean.name:
            raise InputError(
                f"Several mixing steps are taken as one weighted mean, which aggregator = {config.aggregator} is not. "
                "Set gossip-steps = 1."
            )

    @classmethod
    def from_config(cls, config: Any, setup: Setup) -> Self:
        assert setup.topology is not None
        if config.compression != NoCompression.name and setup.topology.period > 1:
            raise InputError(
                f"topology = {config.topology} changes a client's neighbours in each step, so they would always need "
                "whole models. Choose a fixed graph, or compression = none."
            )
        return cls(setup.topology, fleet=setup.fleet)

    def begin(self, model: Model) -> None:
        super().begin(model)
        self._rounds_missed = {}

    def mixing_row(self, client: int, server_round: int) -> Mixture:
        """The clients whose models this one mixes, and their weights."""
        return self.graph_row(client, server_round)

    def graph_row(self, client: int, server_round: int) -> Mixture:
        """The graph's own row, less the neighbours that are left out."""
        sources, weights = self.topology.row(client, server_round)
        left_out = self.is_left_out(sources) & (sources != client)
        if not left_out.any():
            return sources, weights
        # As an entry of its own, so that workers can still share the sum of the others.
        return np.append(sources[~left_out], client), np.append(weights[~left_out], weights[left_out].sum())

    def is_left_out(self, sources: np.ndarray) -> np.ndarray:
        """Which of these clients have a model that is too old to mix."""
        patience = _PATIENCE_WITH_CODEC if self.loop.relay else 1
        if not self._rounds_missed:
            return np.zeros(len(sources), dtype=bool)
        return np.array([self._rounds_missed.get(int(source), 0) >= patience for source in sources], dtype=bool)

    def payload(self, server_round: int, clients: list[int]) -> RecordDict:
        # Until a round has finished, all clients have the first model.
        first = super().payload(server_round, clients) if self.store.is_shared else None
        if first and not self.loop.relay:
            return first
        rows = {client: self.checked_row(client, server_round) for client in clients}
        if self.loop.relay:
            return self.loop.relay.pack(rows, self.fleet.shares_disk, first)
        return pack_mixtures([rows[client] for client in clients], self.store, self.fleet.shares_disk)

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        consensus, answered = Consensus(), []
        for update in updates:
            self.store.write(update.client, update.model)
            consensus.include(update.model)
            answered.append(update.client)
        if not consensus.weight:
            return None
        self.store.advance(self.fleet.num_clients)
        mean, distance = consensus.mean_and_distance()
        self.note_answers(answered, distance)
        return mean

    def note_answers(self, answered: Iterable[int], consensus_distance: float) -> None:
        absent = set(range(self.fleet.num_clients)).difference(answered)
        self._rounds_missed = {client: self._rounds_missed.get(client, 0) + 1 for client in sorted(absent)}
        self.extra_metrics["consensus_distance"] = consensus_distance

    def stored_model(self) -> Model:
        average = Average()
        for client in range(1 if self.store.is_shared else self.fleet.num_clients):
            if client not in self._rounds_missed:
                average.add(self.store.read(client))
        return average.result()

    def restore(self, snapshot: dict[str, Any], layout: Layout) -> ArrayRecord:
        # The oldest checkpoints say who missed the last round, and not how many they had missed.
        self._rounds_missed = dict.fromkeys(snapshot.get("stale", ()), 1)
        return super().restore(snapshot, layout)

    def checked_row(self, client: int, server_round: int) -> Mixture:
        sources, weights = self.mixing_row(client, server_round)
        if not self.directed and abs((total := float(np.sum(weights))) - 1) > 1e-5:
            raise RunError(f"The weights in {self.label}'s mixing row of client {client} sum to {total:.6g}, not 1.")
        return np.asarray(sources, dtype=np.int64), np.asarray(weights, dtype=np.float64)
