"""A Grid that keeps a window of messages in flight and yields the replies in the order sent."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from flwr.app import Error, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid

from .inbox import open_inbox
from .watch import NO_REPLY, DeviceWatch, PendingMessage, Watch

# A reply expires with its message, so the message outlives its deadline by the time that the last poll may need.
_LAST_POLL_SECONDS = 15.0
_SUPERLINK_POLL_SECONDS = 0.5  # each poll is a query of its database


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


class WindowedGrid(Grid):
    """Wraps a Grid. Every message gets exactly one reply, an error if need be, with the message's group id.

    window: messages in flight; None sends all at once, which suits devices, whose SuperLink holds the data.
    patience: seconds after which a message counts as lost, since Flower can lose one without a word.
    retries: how often a message is sent again after an error, such as the death of a Ray worker.
    spool_folder: where a deployment's replies wait for their turn; the temporary folder by default.
    """

    def __init__(
        self,
        grid: Grid,
        window: int | None = 12,
        *,
        patience: float = float("inf"),
        retries: int = 0,
        poll_seconds: float = 0.01,
        spool_folder: Path | None = None,
    ) -> None:
        if window is not None and window < 1:
            raise ValueError(f"window must be at least 1, not {window}")
        self.grid = grid
        self.window = window
        self.patience = patience
        self.retries = retries
        self.poll_seconds = poll_seconds
        self._inbox = open_inbox(grid, spool_folder)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterator[Message]:
        unsent = messages.stream if isinstance(messages, LazyMessages) else iter(messages)
        turn_began = time.monotonic()
        closes_at = turn_began + (float("inf") if timeout is None else timeout)
        pending: deque[PendingMessage] = deque()
        if (upcoming := next(unsent, None)) is None:
            return
        with closing(self._watch(has_deadline=timeout is not None)) as watch:
            while True:
                while upcoming and (self.window is None or len(pending) < self.window):
                    pending.append(self._send(watch, upcoming, closes_at, self.retries))
                    upcoming = next(unsent, None)
                if not pending:
                    return
                first = pending.popleft()
                if self.window is not None:
                    # A message may have queued behind the others, so its patience starts with its turn.
                    first.deadline = min(first.deadline, turn_began + self.patience)
                    if upcoming and turn_began < closes_at:
                        # A straggler here holds up all unsent messages, so it gets half the time left.
                        first.deadline = min(first.deadline, (turn_began + closes_at) / 2)
                yield self._reply_to(watch, first)
                turn_began = time.monotonic()

    def _watch(self, has_deadline: bool) -> Watch:
        if self._inbox.is_remote:
            return DeviceWatch(self._inbox, max(self.poll_seconds, _SUPERLINK_POLL_SECONDS), has_deadline)
        if self.window is None:
            return DeviceWatch(self._inbox, self.poll_seconds, has_deadline)
        return Watch(self._inbox, self.poll_seconds)

    def _send(self, watch: Watch, message: Message, closes_at: float, retries: int) -> PendingMessage:
        now = time.monotonic()
        deadline = min(closes_at, now + self.patience) if self.window is None else closes_at
        if now >= closes_at:
            return _unsent(message, "the round closed before its turn")
        if self.window is None and deadline < float("inf"):
            # So that a device that comes back does not work through a backlog.
            message.metadata.ttl = deadline - now + _LAST_POLL_SECONDS
        if not (message_id := next(iter(self.grid.push_messages([message])), None)):
            return _unsent(message, "the SuperLink did not take the message")
        request = _copy(message, message.content if retries else RecordDict())
        watch.add(sent := PendingMessage(request, message_id, deadline, retries))
        return sent

    def _reply_to(self, watch: Watch, sent: PendingMessage) -> Message:
        reply = watch.reply_to(sent)
        while reply.has_error() and sent.retries_left and time.monotonic() < sent.deadline:
            sent = self._send(watch, sent.request, sent.deadline, sent.retries_left - 1)
            reply = watch.reply_to(sent)
        reply.metadata.group_id = sent.request.metadata.group_id
        return reply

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

    def get_nodes(self) -> Iterable[NodeInfo]:
        return self.grid.get_nodes()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.grid.push_messages(list(messages))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self.grid.pull_messages(message_ids)


def _copy(message: Message, content: RecordDict) -> Message:
    metadata = message.metadata
    return Message(content, metadata.dst_node_id, metadata.message_type, group_id=metadata.group_id)


def _unsent(message: Message, reason: str) -> PendingMessage:
    sent = PendingMessage(_copy(message, RecordDict()), "", 0.0)
    sent.settle(lambda: Error(NO_REPLY, reason))
    return sent
