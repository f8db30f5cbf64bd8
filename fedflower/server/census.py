"""Who is online, and what each node says of itself. The server knows a node's config only by asking it."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from flwr.app import ConfigRecord, Error, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedflower.base.text import printable
from fedflower.protocol.nodes import NodeQuery, NodeReport
from fedflower.strategies import WindowedGrid
from fedflower.strategies.transport.inbox import HeldReply, open_inbox

_ASK_AGAIN_SECONDS = 120
_LOST_SECONDS = 600  # Flower can lose a question without a word
_FAREWELL_SECONDS = 8  # a device polls every 3 s
_MAX_NAME_LENGTH = 63


@dataclass
class Node:
    id: int
    registered_name: str = ""
    login: str = ""
    report: NodeReport | None = None
    errors: int = 0
    question: str | None = None
    """The id of the message that it has yet to answer."""
    ask_at: float | None = 0.0
    """When to ask it next; None while its report stands."""
    count_for: int | None = None
    """The client whose count it has yet to tell."""

    @property
    def name(self) -> str:
        """The operator's word goes before the device's own. Empty where neither gave one."""
        return printable(self.registered_name or (self.report.name if self.report else ""))[:_MAX_NAME_LENGTH]

    @property
    def label(self) -> str:
        return self.name or f"node {self.id}"


class Census:
    """The census never waits for a node."""

    def __init__(self, grid: Grid, query: Callable[[Node], NodeQuery]) -> None:
        self.grid = grid.grid if isinstance(grid, WindowedGrid) else grid
        self.nodes: dict[int, Node] = {}
        self.online: set[int] = set()
        self._query = query
        self._inbox = open_inbox(self.grid)

    def look(self) -> list[Node]:
        """See who is online. Returns the nodes that have logged in again, whose settings may have changed."""
        returned, online = [], set()
        for info in self.grid.get_nodes():
            online.add(info.node_id)
            node = self.nodes.setdefault(info.node_id, Node(info.node_id, info.name, info.last_activated_at))
            if node.login != info.last_activated_at:
                node.login, node.ask_at, node.errors = info.last_activated_at, 0.0, 0
                returned.append(node)
        self.online = online
        return returned

    def ask(self, is_wanted: Callable[[Node], bool]) -> None:
        now = time.monotonic()
        for node in (self.nodes[node_id] for node_id in sorted(self.online)):
            if node.ask_at is not None and node.ask_at <= now and is_wanted(node):
                if node.question:
                    self._inbox.abandon(node.question)
                query = self._query(node).model_dump_json()
                node.question, node.ask_at = self._push(node.id, {"query": query}), now + _LOST_SECONDS

    def ask_later(self, node: Node) -> None:
        if node.ask_at is None:
            node.ask_at = time.monotonic() + _ASK_AGAIN_SECONDS

    def answers(self) -> list[tuple[Node, NodeReport | str]]:
        """The nodes that have answered since the last call, each with its report or its error."""
        asked = {node.question: node for node in self.nodes.values() if node.question}
        answers = [(asked[key], _read(held)) for key, held in self._inbox.pull(asked)] if asked else []
        for node, answer in answers:
            node.question = None
            if isinstance(answer, NodeReport):
                node.report, node.ask_at, node.errors = answer, None, 0
            else:
                node.errors += 1
                node.ask_at = time.monotonic() + (_ASK_AGAIN_SECONDS if node.errors > 1 else 0)
        return answers

    def say_farewell(self, node_ids: Collection[int]) -> None:
        """Flower drops a run's messages when it ends, so this gives the nodes a moment to fetch them."""
        waiting = {key for node_id in node_ids if (key := self._push(node_id, {"farewell": "the run has ended"}))}
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while waiting and time.monotonic() < deadline:
            time.sleep(0.25)
            waiting -= {key for key, _ in self._inbox.pull(waiting)}

    def _push(self, node_id: int, fields: dict[str, str]) -> str | None:
        message = Message(RecordDict({"config": ConfigRecord({**fields})}), node_id, MessageType.QUERY)
        return next(iter(self.grid.push_messages([message])), None) or None


def _read(held: HeldReply) -> NodeReport | str:
    reply = held()
    if isinstance(reply, Error) or reply.has_error():
        return str((reply if isinstance(reply, Error) else reply.error).reason).strip()[-300:]
    try:
        return NodeReport.model_validate_json(str(reply.content["config"]["report"]))
    except (KeyError, ValueError):
        return "its answer is not that of a fedflower device"
