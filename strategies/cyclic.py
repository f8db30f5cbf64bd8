"""Cyclic weight transfer: one model visits every client in order, and nothing is averaged. A cycle is a round.

From "Distributed deep learning networks among institutions for medical imaging" (Chang et al.).
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, Self

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedflower.base.errors import InputError

from .aggregators import Mean
from .arrays import Model, to_record
from .base import RoundStrategy
from .codecs import NoCompression
from .exchange import Traffic, Update
from .fleet import Fleet
from .traits import RoundCost, Setup
from .windowed_grid import LazyMessages


class CyclicTransfer(RoundStrategy):
    """A client that fails is passed over. `hop_timeout` limits each message after a round's first.

    Where one message serves several clients, its config says "chained": each starts from the one before.
    """

    name, label = "cyclic", "Cyclic"
    sequential = exact_on_fast_path = True
    config_keys = ()
    _transient = RoundStrategy._transient | {"hop_timeout", "_travelling", "_grid", "_hops"}

    def __init__(self, fleet: Fleet | int, hop_timeout: float | None = 3600) -> None:
        super().__init__(fleet)
        self.hop_timeout = hop_timeout
        self._travelling: Model | None = None

    @classmethod
    def check(cls, config: Any) -> None:
        if config.aggregator != Mean.name:
            raise InputError(
                f"Under {cls.label} transfer no models meet, so there is no aggregator. Leave that key out."
            )
        if config.compression != NoCompression.name:
            raise InputError(
                f"Under {cls.label} transfer a client has no recent model that a change could be sent from. "
                "Set compression = none."
            )

    @classmethod
    def from_config(cls, config: Any, setup: Setup) -> Self:
        return cls(setup.fleet, config.round_timeout or None)

    def round_cost(self, model_bytes: int) -> RoundCost:
        clients = self._clients_in_a_round()
        return RoundCost(clients, 1, 1.0, clients * model_bytes, model_bytes)

    def payload(self, server_round: int, clients: list[int]) -> RecordDict:
        if self._travelling is None:
            return super().payload(server_round, clients)
        return RecordDict({"arrays": to_record(self._travelling)})

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        # Each message needs the reply before it, so only the first goes out here and `aggregate_train` sends the rest.
        self._travelling, self._grid = None, grid
        hops = super().configure_train(server_round, arrays, ConfigRecord({**config, "chained": True}), grid)
        assert isinstance(hops, LazyMessages)
        self._hops = hops.stream
        return list(islice(self._hops, 1))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        later = (reply for hop in self._hops for reply in self._grid.send_and_receive([hop], timeout=self.hop_timeout))
        return super().aggregate_train(server_round, chain(replies, later))

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        for update in updates:
            self._travelling = update.model
        self.training.check_quorum()
        model, self._travelling = self._travelling, None
        if model is not None:
            self.store_single(server_round, model)
        return model

    def traffic(self) -> Traffic:
        size, total = self.layout.nbytes, sum(self.training.uploads.values())
        return Traffic(2 * size, 2 * size, 0, total, total)
