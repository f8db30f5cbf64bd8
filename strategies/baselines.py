"""The two ends between which federating lies: every client by itself, and all images in one place."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from fedflower.base.errors import InputError

from .aggregators import Mean
from .arrays import Model
from .base import RoundStrategy
from .codecs import NoCompression
from .fleet import Fleet
from .result import Update


class Baseline(RoundStrategy):
    """Its models reach the server only to be stored and scored, which counts as no traffic."""

    @classmethod
    def check(cls, config: Any) -> None:
        if config.aggregator != Mean.name or config.compression != NoCompression.name:
            raise InputError(
                f"Under strategy = {config.strategy} no models meet. Leave out aggregator and compression."
            )


class Alone(Baseline):
    """Each client goes on from its own model. The one that is returned is that of the client with most images."""

    name, label = "alone", "Alone"
    isolated = personalises = stores_each_client = exact_on_fast_path = True
    stored_as: ClassVar[Mapping[str, str]] = {"largest_client": "largest_client", "most_examples": "_most_examples"}

    def __init__(self, fleet: Fleet | int) -> None:
        super().__init__(fleet)
        self.largest_client, self.most_examples = 0, 0.0

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        for update in updates:
            self.store.write(update.client, update.model)
            if update.examples > self.most_examples:
                self.largest_client, self.most_examples = update.client, update.examples
        self.store.advance(self.fleet.num_clients)
        return self.stored_model()

    def stored_model(self) -> Model:
        return self.store.read(self.largest_client)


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

    @property
    def clients_in_a_round(self) -> int:
        return 1

    def select(self, server_round: int) -> list[int]:
        return [0]

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        return next((update.model for update in updates), None)
