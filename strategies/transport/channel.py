"""The questions of one round, each put to some clients, and how each went."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ConfigRecord, MessageType, RecordDict
from flwr.serverapp import Grid

from ..fleet import Fleet
from ..result import Replies
from .exchange import Exchange
from .traffic import TrafficMeter
from .windowed_grid import LazyMessages

Payload = Callable[[list[int]], RecordDict]
Answers = Iterator[tuple[int, dict[str, Any]]]


@dataclass(frozen=True)
class Channel:
    fleet: Fleet
    grid: Grid
    server_round: int
    config: ConfigRecord
    meter: TrafficMeter
    timeout: float | None = None
    outcomes: list[Replies] = field(default_factory=list)

    def exchange(self, clients: Iterable[int]) -> Exchange:
        return Exchange(self.fleet, self.server_round, list(clients), self.meter)

    def ask(
        self, exchange: Exchange, question: str, payload: Payload, is_servers: bool = True, singly: bool = False
    ) -> Answers:
        """With `singly`, each client gets a message of its own."""
        config = ConfigRecord({**self.config, "question": question})
        messages = exchange.messages(
            MessageType.EVALUATE, config, payload, is_servers, exchange.singly() if singly else None
        )
        try:
            yield from exchange.answers(self.grid.send_and_receive(LazyMessages(messages), timeout=self.timeout))
        finally:
            self.outcomes.append(exchange.outcome())
