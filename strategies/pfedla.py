"""pFedLA: the server learns, for each client and layer, how much of every client's model it should get.

    x_i[l] = sum_j alpha_i[l, j] w_j[l]     w_i = train(x_i)     psi_i += lr (dx_i/dpsi_i)^T (w_i - x_i)

There is no global model; the mean of all w_j stands in for one. From "Layer-wised Model Aggregation for
Personalized Federated Learning" (Ma et al.).
"""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from flwr.app import RecordDict

from fedflower.base.errors import InputError

from .aggregators import Mean
from .arrays import Average, Model, to_record
from .fleet import HYPERNETWORK, Fleet
from .hypernetwork import Hypernetwork
from .part import Span
from .result import Update
from .sampling import SamplingStrategy
from .traits import Setup
from .transport.messages import slot_key

_PSI = "pfedla.hypernetwork"


class PFedLA(SamplingStrategy):
    """`layers` gives each layer as (array name, slice of the flattened array); by default each float array is one.

    Whatever lies in no layer stays each client's own.
    """

    name, label = "pfedla", "pFedLA"
    personalises = stores_each_client = exact_on_fast_path = True
    config_keys = ("fraction-train", "clients-per-round", "pfedla-learning-rate")
    _transient = SamplingStrategy._transient | {"_layers"}

    def __init__(
        self,
        fleet: Fleet | int,
        fraction_train: float = 1.0,
        clients_per_round: int = 0,
        learning_rate: float = 0.005,
        layers: Sequence[Span] | None = None,
    ) -> None:
        super().__init__(fleet, fraction_train, clients_per_round)
        self.learning_rate = learning_rate
        self._layers = layers

    @classmethod
    def check(cls, config: Any) -> None:
        if config.aggregator != Mean.name:
            raise InputError(f"{cls.label} learns how to weigh the models itself, so it takes no aggregator.")

    @classmethod
    def from_config(cls, config: Any, setup: Setup) -> Self:
        sampling = config.fraction_train, config.clients_per_round
        return cls(setup.fleet, *sampling, config.pfedla_learning_rate, setup.structure.layers)

    def stored_bytes(self, model_bytes: int) -> int:
        clients = self.fleet.num_clients
        return clients * (model_bytes + 8 * Hypernetwork.size(len(self._layers or ()), clients))

    @property
    def layers(self) -> Sequence[Span]:
        return self._layers or [(name, slice(None)) for name, dtype, _ in self.loop.layout.entries if "f" in dtype]

    def begin(self, model: Model) -> None:
        clients = self.fleet.num_clients
        generators = (self.fleet.generator(HYPERNETWORK, client) for client in range(clients))
        self.store.start(model | {_PSI: Hypernetwork.random(len(self.layers), clients, rng).flat} for rng in generators)

    def payload(self, server_round: int, clients: list[int]) -> RecordDict:
        models = (to_record(self._personal_model(client)) for client in clients)
        return RecordDict({slot_key("arrays", slot): model for slot, model in enumerate(models)})

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        for update in updates:
            sent = self._personal_model(update.client)
            steps = [_part(update.model, span).astype(np.float64) - _part(sent, span) for span in self.layers]
            gradient = np.empty((len(steps), self.fleet.num_clients))
            for other in range(self.fleet.num_clients):
                model = self._model(other)
                gradient[:, other] = [
                    np.einsum("i,i", step, _part(model, span)) for step, span in zip(steps, self.layers, strict=True)
                ]
            network = self._network(update.client)
            network.ascend(gradient, self.learning_rate)
            self.store.write(update.client, {**update.model, _PSI: network.flat})
        self.store.advance(self.fleet.num_clients)
        return self.stored_model()

    def stored_model(self) -> Model:
        average = Average()
        for client in range(self.fleet.num_clients):
            average.add(self._model(client))
        return average.result()

    def _model(self, client: int) -> Model:
        return {name: array for name, array in self.store.read(client).items() if name != _PSI}

    def _network(self, client: int) -> Hypernetwork:
        return Hypernetwork(self.store.read(client)[_PSI].copy(), len(self.layers), self.fleet.num_clients)

    def _personal_model(self, client: int) -> Model:
        shares = self._network(client).shares(client)
        mixed = {name: array.copy() for name, array in self._model(client).items()}
        targets = [_part(mixed, span) for span in self.layers]
        for target in targets:
            target[:] = 0
        for other in range(self.fleet.num_clients):
            model = self._model(other)
            for target, share, span in zip(targets, shares[:, other].tolist(), self.layers, strict=True):
                target += share * _part(model, span)
        return mixed


def _part(model: Model, span: Span) -> np.ndarray:
    return model[span[0]].reshape(-1)[span[1]]
