"""The observer that notes, for each client, the signs by which a report can tell a bad site."""

from typing import Any

import numpy as np

from fedflower.experiment.worker import structure_of
from fedflower.server.observers.base import FinishedRound, Observer, RunContext
from fedflower.strategies import AGGREGATORS, Gossip, GradientTracking
from fedflower.strategies.aggregators import Mean


class ClientSignals(Observer):
    """An update is measured on the server, from the model that arrived. Only the loss is the client's own word."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        structure, first = structure_of(run.experiment.network), run.experiment.first_model["weights"]
        positions = run.fleet.sampled.reshape(-1)
        self._is_trained = ~np.isin(positions, structure.untrained_in("weights"))
        self._first = first[positions[self._is_trained]].astype(np.float64)
        # The server knows where a gossip client started only if it took the plain mean. Otherwise it measures from
        # where the client was before, which a bad neighbour can add to, unless a robust aggregator keeps it out.
        config, uses_graph = self.config, run.job.traits.uses_graph
        is_plain = config.strategy in (Gossip.name, GradientTracking.name) and not run.experiment.is_compressed
        is_plain &= config.aggregator in AGGREGATORS
        self._length_name = "change_length" if uses_graph and not is_plain else "update_length"
        self._only_lengths = uses_graph and not (is_plain and config.aggregator == Mean.name)
        self._stored: dict[int, np.ndarray] = {}
        self._updates: dict[int, np.ndarray] = {}
        self._directions: dict[int, float] = {}

    def begin(self) -> None:
        self.run.fleet.on_sample = self._see_sample

    def _see_sample(self, server_round: int, client: int, sample: np.ndarray) -> None:
        if (start := self._start_of(client, server_round)) is not None:
            update = sample[self._is_trained] - start
            self._updates[client], self._directions[client] = (
                update.astype(np.float32),
                _cosine(update, start - self._first),
            )

    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        reports, updates, directions = finished.result.training.metrics, self._updates, self._directions
        self._stored, self._updates, self._directions = {}, {}, {}
        clients = [client for client, metrics in reports.items() if metrics.get("num-examples")]
        signals = {name: [reports[client].get(name, 0) for client in clients] for name in ("images", "received_loss")}
        if clients and updates.keys() >= set(clients):
            lengths = {client: _length(updates[client]) for client in clients}
            total = sum(updates[client] / (lengths[client] or 1) for client in clients)
            signals[self._length_name] = list(lengths.values())
        if self._length_name in signals and not self._only_lengths:
            signals["update_direction"] = [directions[client] for client in clients]
            signals["update_agreement"] = [_cosine(updates[c], total - updates[c] / (lengths[c] or 1)) for c in clients]
        rounded = {name: [float(f"{value:.3g}") for value in values] for name, values in signals.items()}
        return {"client_signals": {"clients": clients, **rounded}}

    def _start_of(self, client: int, server_round: int) -> np.ndarray | None:
        """The model that the client started from. None where the store does not tell."""
        traits, topology = self.run.job.traits, self.run.experiment.inputs.topology
        if traits.sequential or traits.personalises:
            return None
        if self.run.fleet.store.is_shared:
            return self._sample(0)
        if topology is None:
            return None
        if self._only_lengths:
            return self._sample(client)
        sources, weights = topology.row(client, server_round)
        return np.average([self._sample(source) for source in sources.tolist()], axis=0, weights=weights)

    def _sample(self, row: int) -> np.ndarray:
        if row not in self._stored:
            self._stored[row] = self.run.fleet.sample_of(row)[self._is_trained]
        return self._stored[row]


def _length(vector: np.ndarray) -> float:
    return float(np.sqrt(np.square(vector, dtype=np.float64).sum()))


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.multiply(first, second, dtype=np.float64).sum()) / (_length(first) * _length(second) or 1)
