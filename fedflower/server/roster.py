"""Which node hosts which client. The server knows a node's config only by asking it."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

import fedflower
from fedflower.base.errors import InputError, RunError
from fedflower.data.names import fold, number_names
from fedflower.experiment.inputs import Inputs
from fedflower.protocol.events import Topic, announce
from fedflower.protocol.messages import settings_for_nodes
from fedflower.protocol.nodes import NodeQuery, NodeReport

_ASK_AGAIN_SECONDS = 120
_REMIND_SECONDS = 20


class Roster:
    """`classes` and `fingerprints` are what devices' own data must agree with, as far as that is known."""

    def __init__(self, inputs: Inputs, shared_file: Path, classes: Sequence[str], fingerprints: dict[int, str]) -> None:
        self.config = inputs.config
        self.classes = tuple(classes)
        self.fingerprints = dict(fingerprints)
        self.hosts: dict[int, int] = {}
        self.reports: dict[int, NodeReport] = {}
        self.online: set[int] = set()
        self._query = NodeQuery(
            settings=settings_for_nodes(self.config),
            image_size=inputs.image_size,
            server_has_test=inputs.dataset is not None,
            shared_file=str(shared_file),
        )
        self._asked_at: dict[int, float] = {}
        self._questions: dict[str, int] = {}
        self._refused: set[int] = set()
        self._erred: set[int] = set()

    @property
    def simulation(self) -> NodeReport | None:
        """Any simulated node's report; None when the nodes are devices."""
        first = next(iter(self.reports.values()), None)
        return first if first and first.simulated_nodes else None

    def assemble(self, grid: Grid) -> None:
        """Wait for every client's node. After `join-timeout`, a quorum will do."""
        began = reminded = time.monotonic()
        while not self._is_complete():
            self._ask_newcomers(grid)
            for node in self._collect_answers(grid):
                self._admit(node)
            now = time.monotonic()
            if now - began > self.config.join_timeout and not self._is_complete():
                self._go_on_without_the_rest()
                break
            if now - reminded > _REMIND_SECONDS and not self.simulation:
                awaited = "Ray's workers" if self._seems_simulated() else f"devices with partition-id {self._absent()}"
                announce(Topic.NOTE, f"Waiting for {awaited}.")
                reminded = now
            time.sleep(0.02 if now - began < 5 or self.simulation else 0.2)
        hosts = (self.reports[node] for _, node in sorted(self.hosts.items()))
        self.classes = self.classes or number_names(name for report in hosts for name in report.own_classes)[0]

    def refresh(self, grid: Grid, failing: set[int]) -> None:
        """Let restarted devices back in, without waiting for them. Without authentication they have a new node id."""
        if self.simulation:
            return
        self._ask_newcomers(grid)
        self._collect_answers(grid)
        for node in (self.online & set(self.reports)) - set(self.hosts.values()):
            client = self.reports[node].partition_id
            is_vacant = client in failing or self.hosts.get(client or 0) not in self.online
            if client is not None and is_vacant and not self._objection(self.reports[node]):
                self.reports.pop(self.hosts.pop(client, -1), None)
            try:
                self._admit(node)
            except InputError as refusal:
                if node not in self._refused:
                    announce(Topic.NOTE, str(refusal))
                self._refused.add(node)
                if self._objection(self.reports[node]):
                    del self.reports[node]  # so that it is asked again, in case it has been mended

    def _seems_simulated(self) -> bool:
        """Until a node has answered, the only sign is that Flower loaded Ray."""
        return bool(self.simulation) if self.reports else "ray" in sys.modules

    def _is_complete(self) -> bool:
        if simulation := self.simulation:
            return len(self.reports) == simulation.simulated_nodes
        return len(self.hosts) == self.config.num_clients and self.online <= set(self.reports) | self._overdue()

    def _overdue(self) -> set[int]:
        """Nodes that had time to show a duplicate id, and stayed silent."""
        return {node for node, asked_at in self._asked_at.items() if time.monotonic() - asked_at > _REMIND_SECONDS}

    def _ask_newcomers(self, grid: Grid) -> None:
        self.online, now = set(grid.get_node_ids()), time.monotonic()
        for node in sorted(self.online - set(self.reports)):
            if node not in self._asked_at or now - self._asked_at[node] > _ASK_AGAIN_SECONDS:
                content = RecordDict({"config": ConfigRecord({"query": self._query.model_dump_json()})})
                message_ids = grid.push_messages([Message(content, node, MessageType.QUERY)])
                self._questions |= {message_id: node for message_id in message_ids if message_id}
                self._asked_at[node] = now

    def _collect_answers(self, grid: Grid) -> list[int]:
        answered = []
        for reply in grid.pull_messages(list(self._questions)) if self._questions else ():
            node = self._questions.pop(reply.metadata.reply_to_message_id)
            if reply.has_error():
                cause = f"Node {node} could not answer: {str(reply.error.reason).strip()[-300:]!r}"
                if node in self._erred and self._seems_simulated():
                    raise RunError(cause)  # a device may be mended while we wait, but a simulated node will not
                announce(Topic.NOTE, cause)
                if node not in self._erred:
                    del self._asked_at[node]  # one more try at once
                self._erred.add(node)
            elif node not in self.reports:
                self.reports[node] = NodeReport.model_validate_json(str(reply.content["config"]["report"]))
                answered.append(node)
        return answered

    def _admit(self, node: int) -> None:
        report, config = self.reports[node], self.config
        client = report.partition_id
        if client is not None and client >= config.num_clients and not report.simulated_nodes:
            return
        if problem := self._objection(report):
            name = f"Node {node}" if client is None else f"The device with partition-id {client} (node {node})"
            raise InputError(f"{'A simulated node' if report.simulated_nodes else name} is refused. {problem}")
        assert client is not None
        if self.hosts.get(client) in self.online:
            raise InputError(
                f"Nodes {self.hosts[client]} and {node} both have partition-id {client}. Give each device its own."
            )
        self.hosts[client] = node
        if not report.simulated_nodes:
            self.fingerprints[client] = report.own_fingerprint

    def _objection(self, report: NodeReport) -> str:
        if report.problem:
            return report.problem
        if report.version != fedflower.__version__:
            return f"It runs fedflower {report.version}, and the server {fedflower.__version__}."
        if self.config.device == "cuda" and not report.has_cuda:
            remedy = " or give the clients GPUs with --federation-config" if report.simulated_nodes else ""
            return f"device = cuda, but it has no GPU. Set device = auto or cpu{remedy}."
        known = set(map(fold, self.classes))
        if unknown := [name for name in report.own_classes if known and fold(name) not in known]:
            return f"It has the unknown class {unknown[0]!r}. The run's classes are {', '.join(self.classes):.300}."
        if self.fingerprints.get(report.partition_id or 0, report.own_fingerprint) != report.own_fingerprint:
            return "Its data differs from the data that the run began with. Restore it, or start a new run."
        return ""

    def _absent(self) -> str:
        absent = [str(client) for client in range(self.config.num_clients) if client not in self.hosts]
        return ", ".join(absent[:10]) + (f" and {len(absent) - 10} more" if len(absent) > 10 else "")

    def _go_on_without_the_rest(self) -> None:
        config = self.config
        if self.simulation:
            raise RunError(f"The simulated nodes did not all answer in join-timeout = {config.join_timeout:g} s.")
        if len(self.hosts) == config.num_clients:
            return
        absence = f"After join-timeout = {config.join_timeout:g} s, no device has partition-id {self._absent()}."
        if len(self.hosts) < max(1, config.quorum * config.num_clients):
            raise RunError(f"{absence} Start them, or lower num-clients = {config.num_clients}.")
        announce(Topic.NOTE, f"{absence} The run starts without them; they can join later.")
