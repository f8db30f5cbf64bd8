"""Watch the messages in flight, until each has its reply or is past its deadline."""

import threading
import time
from dataclasses import dataclass, field

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from flwr.proto.node_pb2 import NodeInfo

from .inbox import BROKEN_UPLOAD, HeldReply, Inbox

NO_REPLY = ErrorCode.UNKNOWN
OVERDUE = Error(NO_REPLY, "no reply before the deadline")

DIED = "offline: it died or lost its connection during its turn"
SILENT = "offline: no reply before the deadline, and its heartbeat is overdue"
RESTARTED = "restarted: it logged in again during its turn, and its work was lost"
TOO_SLOW = "too slow: online, but no reply before the deadline"
SLOW_UPLOAD = "too slow: online, but its upload did not finish in time"

_LOST = (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE, ErrorCode.NODE_UNAVAILABLE)
_CHECK_NODES_SECONDS = 5.0
_AFTER_RESTART_SECONDS = 120.0


@dataclass(eq=False)
class PendingMessage:
    request: Message
    message_id: str
    deadline: float
    retries_left: int = 0
    reply: HeldReply | None = None
    settled: threading.Event = field(default_factory=threading.Event)

    @property
    def node(self) -> int:
        return self.request.metadata.dst_node_id

    def settle(self, reply: HeldReply) -> None:
        self.reply = reply
        self.settled.set()


class Watch:
    """Polls while someone waits. That will do where stored replies keep, as in a simulation."""

    def __init__(self, inbox: Inbox, poll_seconds: float) -> None:
        self.inbox, self.poll_seconds = inbox, poll_seconds
        self._pending: dict[str, PendingMessage] = {}

    def add(self, sent: PendingMessage) -> None:
        self._pending[sent.message_id] = sent

    def reply_to(self, sent: PendingMessage) -> Message:
        """Wait for the reply, or make the error that stands for it."""
        self._await(sent)
        assert sent.reply is not None
        outcome, sent.reply = sent.reply(), None
        if isinstance(outcome, Message) and not (outcome.has_error() and outcome.error.code in _LOST):
            return outcome
        error = outcome if isinstance(outcome, Error) else outcome.error
        return Message(self._explained(sent, error), reply_to=sent.request)

    def close(self) -> None:
        pass

    def _await(self, sent: PendingMessage) -> None:
        began = time.monotonic()
        while not sent.settled.is_set():
            self._poll()
            # Polling takes processor time from the workers, so it slows down during a long wait.
            sent.settled.wait(max(self.poll_seconds, min(0.05, (time.monotonic() - began) / 50)))

    def _explained(self, sent: PendingMessage, error: Error) -> Error:
        return error

    def _poll(self) -> None:
        # Due before the pull, so that every message gets one look after its deadline.
        pending, now = self._pending.copy(), time.monotonic()
        due = [message_id for message_id, sent in pending.items() if sent.deadline <= now]
        for message_id, reply in self.inbox.pull(pending):
            if sent := self._pending.pop(message_id, None):
                sent.settle(reply)
        for message_id in due:
            if sent := self._pending.pop(message_id, None):
                was_uploading = self.inbox.is_uploading(message_id)
                self.inbox.abandon(message_id)
                sent.settle((lambda: BROKEN_UPLOAD) if was_uploading else (lambda: OVERDUE))


class DeviceWatch(Watch):
    """Polls in a thread of its own, so that neither a slow reader of replies nor a slow sender loses any.

    has_deadline: whether the round closes by itself. If not, a restarted device is not waited for long.
    """

    def __init__(self, inbox: Inbox, poll_seconds: float, has_deadline: bool) -> None:
        super().__init__(inbox, poll_seconds)
        self._has_deadline = has_deadline
        self._logins = {node: info.last_activated_at for node, info in self._online().items()}
        self._closed = threading.Event()
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._keep_polling, name="replies", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=5)  # Flower retries for ever if the SuperLink is gone

    def _await(self, sent: PendingMessage) -> None:
        while not sent.settled.wait(0.2):
            if self._failure:
                raise self._failure

    def _explained(self, sent: PendingMessage, error: Error) -> Error:
        if error is not OVERDUE and error.code not in _LOST:
            return error
        info = self._online().get(sent.node)
        if info and self._has_restarted(info):
            reason = RESTARTED
        elif not info or error.code == ErrorCode.NODE_UNAVAILABLE:
            reason = DIED
        elif info.heartbeat_interval and info.online_until - time.time() < info.heartbeat_interval:
            reason = SILENT  # Flower counts a node as online for two intervals after its last heartbeat
        else:
            reason = SLOW_UPLOAD if error is BROKEN_UPLOAD else TOO_SLOW
        return Error(error.code, reason)

    def _online(self) -> dict[int, NodeInfo]:
        return {info.node_id: info for info in self.inbox.grid.get_nodes()}

    def _has_restarted(self, info: NodeInfo) -> bool:
        return self._logins.get(info.node_id, info.last_activated_at) != info.last_activated_at

    def _keep_polling(self) -> None:
        checked_at = time.monotonic()
        try:
            while not self._closed.wait(self.poll_seconds):
                if time.monotonic() - checked_at > _CHECK_NODES_SECONDS:
                    self._hasten_lost_causes()
                    checked_at = time.monotonic()
                if self._pending:
                    self._poll()
        except BaseException as error:
            self._failure = error

    def _hasten_lost_causes(self) -> None:
        """Flower says nothing of a node that dies during its upload, or that restarts between two polls."""
        online, now = self._online(), time.monotonic()
        for sent in self._pending.copy().values():
            if sent.node not in online and self.inbox.is_uploading(sent.message_id):
                sent.deadline = now
            elif sent.node in online and self._has_restarted(online[sent.node]) and not self._has_deadline:
                # It may not have had the message before its restart, and then it still answers.
                sent.deadline = min(sent.deadline, now + _AFTER_RESTART_SECONDS)
