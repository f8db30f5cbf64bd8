"""The two ends between which federating lies: every client by itself, and all images in one place."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from fedflower.base.errors import InputError

from .aggregators import Mean
from .arrays import Model
from .base import RoundStrategy
from .codecs import NoCompression
from .exchange import Traffic, Update
from .fleet import Fleet
from .messages import pack_mixtures
from .traits import RoundCost


class Baseline(RoundStrategy):
    """Its models reach the server only to be stored and scored, which counts as no traffic."""

    config_keys: ClassVar[tuple[str, ...] | None] = ()

    @classmethod
    def check(cls, config: Any) -> None:
        if config.aggregator != Mean.name or config.compression != NoCompression.name:
            raise InputError(
                f"Under strategy = {config.strategy} no models meet. Leave out aggregator and compression."
            )

    def payload_bytes(self, content: RecordDict, slot: int, client: int) -> Counter[int]:
        return Counter()

    def download_bytes(self, content: RecordDict, slot: int, client: int) -> int:
        return 0

    def traffic(self) -> Traffic:
        return Traffic(0, 0, 0, 0, 0)


class Alone(Baseline):
    """Each client goes on from its own model. The one that is returned is that of the client with most images."""

    name, label = "alone", "Alone"
    isolated = personalises = exact_on_fast_path = True

    def __init__(self, fleet: Fleet | int) -> None:
        super().__init__(fleet)
        self.largest_client, self._most_examples = 0, 0.0

    def round_cost(self, model_bytes: int) -> RoundCost:
        clients = self.fleet.num_clients
        return RoundCost(clients, clients, 0.0, 0.0, clients * model_bytes)

    def adopts(self, server_round: int, arrays: ArrayRecord) -> bool:
        return server_round == 1

    def model_of(self, client: int) -> Model:
        return self.store.current.read(self._row_of(client))

    def payload(self, server_round: int, clients: list[int]) -> RecordDict:
        own_rows = [(np.array([self._row_of(client)]), np.ones(1)) for client in clients]
        return pack_mixtures(own_rows, self.store.current, self.fleet.shares_disk, shared=True)

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        generation = self.store.open_generation(server_round, self.layout)
        for update in updates:
            generation.write(update.client, update.model)
            if update.examples > self._most_examples:
                self.largest_client, self._most_examples = update.client, update.examples
        self.training.check_quorum()
        for client in set(range(self.fleet.num_clients)) - set(generation.checksums):
            generation.write(client, self.model_of(client))
        self.store.advance(generation)
        return self.model_of(self.largest_client)

    def restored_model(self, snapshot: dict[str, Any]) -> Model:
        return self.model_of(self.largest_client)

    def _row_of(self, client: int) -> int:
        return client if len(self.store.current.checksums) > 1 else 0


class Pooled(Baseline):
    """Client 0 trains on the images of all, which the app hands to it."""

    name, label = "pooled", "Pooled"
    pools_data = exact_on_fast_path = True

    @classmethod
    def check(cls, config: Any) -> None:
        super().check(config)
        if config.faulty_clients:
            raise InputError(
                f"Under strategy = {config.strategy} no client trains by itself. Leave out faulty-clients."
            )

    def round_cost(self, model_bytes: int) -> RoundCost:
        return RoundCost(1, 1, 0.0, 0.0, model_bytes)

    def select(self, server_round: int) -> list[int]:
        return [0]

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        model = next((update.model for update in updates), None)
        self.training.check_quorum()
        if model is not None:
            self.store_single(server_round, model)
        return model
