"""Cyclic weight transfer: one model visits every client in order, and nothing is averaged. A cycle is a round.

From "Distributed deep learning networks among institutions for medical imaging" (Chang et al.).
"""

from collections.abc import Iterator
from typing import Any

from flwr.app import RecordDict

from fedflower.base.errors import InputError

from .aggregators import Mean
from .arrays import Model, to_record
from .base import RoundStrategy
from .codecs import NoCompression
from .result import Update


class CyclicTransfer(RoundStrategy):
    """A client that fails is passed over.

    Where one message serves several clients, its config says "chained": each starts from the one before.
    """

    name, label = "cyclic", "Cyclic"
    sequential = exact_on_fast_path = True
    _transient = RoundStrategy._transient | {"_travelling"}
    _travelling: Model | None = None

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

    def payload(self, server_round: int, clients: list[int]) -> RecordDict:
        if self._travelling is None:
            return super().payload(server_round, clients)
        return RecordDict({"arrays": to_record(self._travelling)})

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        try:
            for update in updates:
                self._travelling = update.model
            return self._travelling
        finally:
            self._travelling = None
