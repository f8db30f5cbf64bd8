"""A Grid that keeps a window of messages in flight and yields the replies in the order sent."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

NO_REPLY = 0  # Flower's code for an error of unknown cause
_PULL_AHEAD = 8


class LazyMessages:
    """Messages that are built only when a WindowedGrid has room for them.

    Any other Grid gets a list: Flower's deployment grid iterates twice, so a generator would send nothing.
    """

    def __init__(self, messages: Iterator[Message]) -> None:
        self.stream = messages
        self._all: list[Message] = []

    def __iter__(self) -> Iterator[Message]:
        self._all.extend(self.stream)
        return iter(self._all)


@dataclass
class _Flight:
    request: Message
    message_id: str | None
    sent_at: float
    retries_left: int
    reply: Message | None = None


class WindowedGrid(Grid):
    """Wraps a Grid. Every message gets exactly one reply, an error if need be, with the message's group id.

    window: messages in flight; None sends all at once, which suits devices, whose SuperLink holds the data.
    patience: seconds after which a message counts as lost, since Flower can lose one without a word.
    retries: how often a message is sent again after an error, such as the death of a Ray worker.
    """

    def __init__(
        self,
        grid: Grid,
        window: int | None = 12,
        *,
        patience: float = float("inf"),
        retries: int = 0,
        poll_seconds: float = 0.01,
    ) -> None:
        if window is not None and window < 1:
            raise ValueError(f"window must be at least 1, not {window}")
        self.grid = grid
        self.window = window
        self.patience = patience
        self.retries = retries
        self.poll_seconds = poll_seconds

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        unsent = messages.stream if isinstance(messages, LazyMessages) else iter(messages)
        turn_began = time.monotonic()
        closes_at = turn_began + (float("inf") if timeout is None else timeout)
        flights: deque[_Flight] = deque()
        upcoming = next(unsent, None)
        while True:
            while upcoming and (self.window is None or len(flights) < self.window):
                flights.append(self._send(upcoming, closes_at, self.retries))
                upcoming = next(unsent, None)
            if not flights:
                return
            # In a window, a message may have queued behind the others, so its patience starts with its turn.
            since = flights[0].sent_at if self.window is None else turn_began
            # A straggler at the head of a full window holds up all unsent messages, so it gets half the time left.
            last_moment = (since + closes_at) / 2 if upcoming and since < closes_at else closes_at
            reply = self._await_first(flights, min(last_moment, since + self.patience))
            reply.metadata.group_id = flights.popleft().request.metadata.group_id
            yield reply
            turn_began = time.monotonic()

    def _send(self, message: Message, closes_at: float, retries: int) -> _Flight:
        now = time.monotonic()
        if now >= closes_at:
            return _Flight(message, None, now, 0, _error(message, "the round closed before its turn"))
        allowed = min(closes_at - now, self.patience)
        if self.window is None and allowed < float("inf"):
            message.metadata.ttl = allowed  # so that a device that comes back does not work through a backlog
        message_id = next(iter(self.grid.push_messages([message])), None)
        if not retries:
            message = _copy(message, RecordDict())
        refusal = None if message_id else _error(message, "the SuperLink did not take the message")
        return _Flight(message, message_id, now, retries, refusal)

    def _await_first(self, flights: deque[_Flight], deadline: float) -> Message:
        began = time.monotonic()
        while (reply := flights[0].reply) is None:
            overdue = time.monotonic() >= deadline
            self._pull(flights, overdue)
            if flights[0].reply is None:
                if overdue:
                    return _error(flights[0].request, "no reply before the deadline")
                # Polling takes processor time from the workers, so it slows down during a long wait.
                time.sleep(max(self.poll_seconds, min(0.05, (time.monotonic() - began) / 50)))
        return reply

    def _pull(self, flights: deque[_Flight], overdue: bool) -> None:
        ahead = enumerate(islice(flights, _PULL_AHEAD))
        awaited = {flight.message_id: place for place, flight in ahead if flight.message_id and flight.reply is None}
        for reply in self.grid.pull_messages(list(awaited)):
            # Errors that the SuperLink makes carry its own node id, so only the message id tells whose they are.
            place = awaited[reply.metadata.reply_to_message_id]
            flight = flights[place]
            if reply.has_error() and flight.retries_left and not overdue:
                again = _copy(flight.request, flight.request.content)
                flights[place] = self._send(again, float("inf"), flight.retries_left - 1)
            else:
                flight.reply = reply

    def set_run(self, run: Any) -> None:
        self.grid.set_run(run)

    @property
    def run(self) -> Any:
        return self.grid.run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return self.grid.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.grid.push_messages(list(messages))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self.grid.pull_messages(message_ids)


def _copy(message: Message, content: RecordDict) -> Message:
    metadata = message.metadata
    return Message(content, metadata.dst_node_id, metadata.message_type, group_id=metadata.group_id)


def _error(request: Message, reason: str) -> Message:
    return Message(Error(NO_REPLY, reason), reply_to=request)
