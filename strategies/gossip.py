"""Gossip (DFedAvg). The server only relays: each client mixes its neighbours' models, then trains.

    x_i = sum_j a_ij w_j(t-1)        w_i(t) = train(x_i)

A ClientApp gets x_i from `starting_model(message.content)`. The mean model is for evaluation, and is never sent
back for training.

A client that misses a round keeps its last model. In the next round its neighbours leave that stale model out and
add its weight to their own, so every row still sums to 1.
"""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from fedflower.base.errors import InputError, RunError

from .aggregators import Mean
from .arrays import Average, Model
from .base import RoundStrategy
from .choco import RELAY, ChangeRelay
from .codecs import NoCompression
from .consensus import Consensus
from .exchange import Traffic, Update
from .fleet import Fleet
from .graph import Graph
from .messages import SERVER, Encoded, Mixture, has_neighbours, mixture_of, pack_mixtures, record_bytes
from .traits import RoundCost, Setup
from .turn import Turn

# With a codec, leaving a neighbour out costs a resynchronisation, so a short absence is sat out.
_PATIENCE_WITH_CODEC = 3
_EITHER_NEIGHBOUR = -2  # as a sender: any neighbour, which gets as much in return


class Gossip(RoundStrategy):
    """DFedAvg, from "Decentralized Federated Averaging" (Sun, Li and Wang). `mixing_row` gives the weights."""

    name, label = "gossip", "DFedAvg"
    uses_graph = exact_on_fast_path = True
    config_keys: ClassVar[tuple[str, ...] | None] = ()
    _transient = RoundStrategy._transient | {
        "topology",
        "_first_topology",
        "_change_relay",
        "_stale",
        "_rows",
        "_changes",
        "_degrees",
    }

    def __init__(self, topology: Graph, fleet: Fleet | None = None) -> None:
        self._change_relay = ChangeRelay()
        super().__init__(fleet or topology.num_clients)
        if topology.num_clients != self.fleet.num_clients:
            raise ValueError(f"The graph has {topology.num_clients} nodes, for {self.fleet.num_clients} clients.")
        if getattr(topology, "directed", False) and not self.directed:
            raise ValueError("The rows of a directed graph do not sum to 1, so only push-sum can mix over it.")
        self.topology = topology
        self._first_topology = topology
        self._rounds_missed: dict[int, int] = {}
        """For the clients that missed the last round, how many they have missed in a row."""
        self._stale = np.zeros(topology.num_clients, dtype=bool)
        self._rows: dict[int, Mixture] = {}
        self._degrees = 0, np.zeros(0)

    @classmethod
    def usual_name(cls, settings: Mapping[str, Any]) -> tuple[str, tuple[str, ...]]:
        if cls is not Gossip:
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
        if "fleet" in inspect.signature(cls).parameters:
            return cls(setup.topology, fleet=setup.fleet)
        return cls(setup.topology, setup.fleet)

    @property
    def mixes_plainly(self) -> bool:
        """Whether a client is sent the whole models of its row of the graph, and starts from their aggregate."""
        kind = type(self)
        is_stock = (kind.mixing_row, kind.payload, self.client_turn.start) == (
            Gossip.mixing_row,
            Gossip.payload,
            Turn.start,
        )
        return is_stock and not self.is_compressed and self.topology is self._first_topology

    def stateful_parts(self) -> dict[str, object]:
        return {"relay": self._change_relay}

    def round_cost(self, model_bytes: int) -> RoundCost:
        clients, degrees = self._clients_in_a_round(), self.topology.step_degrees(1)
        traffic, stored = clients * float(degrees.mean()) * model_bytes, self.fleet.num_clients * model_bytes
        return RoundCost(clients, clients, float(degrees.mean()), traffic, stored, 1 + int(degrees.max()))

    def adopts(self, server_round: int, arrays: ArrayRecord) -> bool:
        return server_round == 1

    def begin(self, model: Model) -> None:
        super().begin(model)
        self._first_topology = self.topology
        self._stale[:], self._rounds_missed = False, {}

    def mixing_row(self, client: int, server_round: int) -> Mixture:
        """The clients whose models this one mixes, and their weights."""
        sources, weights = self.topology.row(client, server_round)
        left_out = self.is_left_out(sources) & (sources != client)
        if not left_out.any():
            return sources, weights
        # As an entry of its own, so that workers can still share the sum of the others.
        return np.append(sources[~left_out], client), np.append(weights[~left_out], weights[left_out].sum())

    def is_left_out(self, sources: np.ndarray) -> np.ndarray:
        """Which of these clients have a model that is too old to mix."""
        if self._compressor is None:
            return self._stale[sources]
        return np.array(
            [self._rounds_missed.get(source, 0) >= _PATIENCE_WITH_CODEC for source in sources.tolist()], dtype=bool
        )

    def payload(self, server_round: int, clients: list[int]) -> RecordDict:
        if self._all_alike and not self._compressor:
            return super().payload(server_round, clients)
        rows = {client: self._mixture(client, server_round) for client in clients}
        if not self._compressor:
            return pack_mixtures(list(rows.values()), self.store.current, self.fleet.shares_disk)
        self._rows |= rows
        first = (lambda: RoundStrategy.payload(self, server_round, clients)) if self._all_alike else None
        return self._change_relay.pack(rows, self.store, self.fleet.shares_disk, first)

    def compression_reference(self, client: int) -> Model:
        return self.store.current.read(0 if self._all_alike else client)

    def _decode_reply(self, client: int, encoded: Encoded) -> Model:
        model = super()._decode_reply(client, encoded)
        self._changes.put(str(client), encoded.payload)
        return model

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        generation = self.store.open_generation(server_round, self.layout)
        consensus = Consensus()
        for update in updates:
            generation.write(update.client, update.model)
            consensus.include(update.model)
        self.training.check_quorum()
        if not consensus.weight:
            return None
        self._stale[:] = False
        for client in set(range(self.fleet.num_clients)) - set(generation.checksums):
            self._stale[client] = True
            generation.write(client, self.compression_reference(client))
        self.store.advance(generation)
        mean, self.extra_metrics["consensus_distance"] = consensus.mean_and_distance()
        return mean

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        self._changes = self.store.files["incoming"] = self.store.open_file()
        try:
            outcome = super().aggregate_train(server_round, replies)
        finally:
            del self.store.files["incoming"]
        if uploads := self.training.uploads:
            absent = (client for client in range(self.fleet.num_clients) if client not in uploads)
            self._rounds_missed = {client: self._rounds_missed.get(client, 0) + 1 for client in absent}
            if self._compressor:
                self.store.files[RELAY] = self._changes
                self._change_relay.round_ended({client: self._rows[client] for client in uploads}, dict(uploads))
        return outcome

    def payload_bytes(self, content: RecordDict, slot: int, client: int) -> Counter[int]:
        size, server_round = self.layout.nbytes, self.training.server_round
        if self._compressor:
            return self._change_relay.downloads(content, slot, size)
        further = Counter({SERVER: record_bytes(content, slot) - size * (mixture_of(content, slot) is None)})
        if not (row := mixture_of(content, slot) if has_neighbours(content, slot) else None) and not self._all_alike:
            return further + Counter({SERVER: 2 * size})  # the server's own model, and the upload that it needed
        usual = Gossip.mixing_row(self, client, server_round)
        sources, _ = row or self._mixture(client, server_round)
        if np.array_equal(sources, usual[0]) and not self.directed:
            # Peers would take the steps of multi-gossip one by one, and would not know who is missing.
            return further + Counter({_EITHER_NEIGHBOUR: int(self._step_degrees(server_round)[client]) * size})
        return further + Counter(dict.fromkeys(set(sources.tolist()) - {client}, size))

    def traffic(self) -> Traffic:
        uploads, sent = self.training.uploads, Counter[int]()
        received = {client: self.bytes_received.get(client, Counter()) for client in uploads}
        for sizes in received.values():
            sent.update(sizes)
        moved = [sizes.total() + sizes[_EITHER_NEIGHBOUR] + sent[client] for client, sizes in received.items()]
        per_client = (2 * sent.total() - sent[SERVER]) // max(1, len(moved))
        return Traffic(per_client, max(moved, default=0), sent[SERVER], sent.total(), sum(uploads.values()))

    def snapshot(self) -> dict[str, Any]:
        snapshot = super().snapshot()
        if self.topology is not self._first_topology and type(self).snapshot is Gossip.snapshot:
            snapshot["unstored"].append("The strategy has replaced `topology` by another graph")
        return {**snapshot, "stale": np.flatnonzero(self._stale).tolist()}

    def restored_model(self, snapshot: dict[str, Any]) -> Model:
        self._first_topology = self.topology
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
        sources, weights = self.mixing_row(client, server_round)
        if not self.directed and abs((total := float(np.sum(weights))) - 1) > 1e-5:
            raise RunError(f"The weights in {self.label}'s mixing row of client {client} sum to {total:.6g}, not 1.")
        return np.asarray(sources, dtype=np.int64), np.asarray(weights, dtype=np.float64)

    def _step_degrees(self, server_round: int) -> np.ndarray:
        if self._degrees[0] != server_round:
            self._degrees = server_round, self.topology.step_degrees(server_round)
        return self._degrees[1]
