"""Which node hosts which client, and what each device is called."""

import sys
import time
import uuid
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

import fedflower
from fedflower.base.errors import InputError, RunError, did_you_mean
from fedflower.base.text import first_few, printable
from fedflower.blind.keyring import servers_roster
from fedflower.data.class_names import class_key, positions_among, refuse_near_misses
from fedflower.data.names import number_names
from fedflower.experiment.inputs import Inputs
from fedflower.fleet.refusals import REFUSED
from fedflower.privacy.counts import count_epsilon
from fedflower.protocol.events import note
from fedflower.protocol.messages import settings_for_nodes
from fedflower.protocol.nodes import NodeQuery, NodeReport, plugins_on_nodes
from fedflower.server.census import Census, Node

_REMIND_SECONDS, _REFUSALS_SECONDS = 20, 30
_MOST_NOTES, _LONGEST_NOTE = 20, 1000
_SLOW_START = (
    "If a device's log repeats error 401, plain flower-supernode is too slow to start there: use the unit that "
    "`fedflower fleet renew` writes."
)


class Roster:
    """`classes` and `fingerprints` are what devices' own data must agree with, as far as that is known.

    A device is the client that its place in `devices` says, or without that key, its partition-id.
    """

    def __init__(self, inputs: Inputs, shared_file: Path, classes: Sequence[str], fingerprints: dict[int, str]) -> None:
        self.config = inputs.config
        stored = inputs.stored_info
        self.run_id = str(stored["id"]) if stored else uuid.uuid4().hex
        self.count_epsilon = float(stored.get("count_epsilon", 0)) if stored else count_epsilon(self.config)
        self.is_blind, self.why_open = bool(stored and stored.get("blind")), str((stored or {}).get("why_open", ""))
        """A new run settles both once its devices are known."""
        self.peers = servers_roster()
        """The devices' keys, as the fleet's authority has signed them. It holds until the run ends or is resumed."""
        self.classes = tuple(classes)
        self.fingerprints = dict(fingerprints)
        self.hosts: dict[int, int] = {}
        self.reports: dict[int, NodeReport] = {}
        self.online: set[int] = set()
        self.counts: dict[int, int] = {}
        """What devices have told of the number of their training images."""
        self._counted: Collection[int] | None = None
        self._query = NodeQuery(
            settings=settings_for_nodes(inputs.data_config),
            image_size=inputs.image_size,
            server_has_test=inputs.dataset is not None,
            shared_file=str(shared_file),
            run_id=self.run_id,
            classes=self.classes,
            count_epsilon=self.count_epsilon,
            plugins=plugins_on_nodes(self.config),
        )
        self._chosen = {name.casefold(): client for client, name in enumerate(self.config.device_names)}
        self._names = dict(enumerate(self.config.device_names))
        self._refusals: dict[int, str] = {}
        self._noted: set[str] = set()
        self._census: Census

    @property
    def terms(self) -> dict[str, Any]:
        """What the devices were told before there was a run.json, which then records it."""
        sight = {"blind": self.is_blind} | ({"why_open": self.why_open} if self.why_open else {})
        return {"id": self.run_id, **sight} | ({"count_epsilon": self.count_epsilon} if self.count_epsilon else {})

    @property
    def simulation(self) -> NodeReport | None:
        """Any simulated node's report; None when the nodes are devices."""
        first = next(iter(self.reports.values()), None)
        return first if first and first.simulated_nodes else None

    @property
    def names(self) -> dict[int, str]:
        """Every client's device, as `device-N` where it has no name or has not joined. Empty in a simulation."""
        clients = range(0 if self.simulation else self.config.num_clients)
        return {client: self._names.get(client, _plain_name(client)) for client in clients}

    def why_absent(self, client: int) -> str:
        """Why no online node hosts this client."""
        if client in self.hosts:
            return "offline"
        return self._refusals.get(client, "absent: it has not joined the run")

    def assemble(self, grid: Grid) -> None:
        """Wait for every client's node, and for all who might claim its place. After `join-timeout`, for a quorum."""
        self._census = Census(grid, self._query_for)
        began = reminded = time.monotonic()
        refusals: dict[int, str] = {}
        while True:
            for node in self._survey():
                try:
                    self._admit(node)
                except InputError as refusal:
                    refusals[node.id] = str(refusal)
            now = time.monotonic()
            # Each refusal may need a call to a site, so the operator should hear of all at once.
            if refusals and (self.simulation or not self._unheard() or now - began > _REFUSALS_SECONDS):
                raise InputError("\n".join(sorted(set(refusals.values()))))
            if self._is_complete():
                break
            if now - began > self.config.join_timeout and not refusals:
                self._go_on_without_the_rest()
                break
            if now - reminded > _REMIND_SECONDS and not self.simulation:
                self._remind()
                reminded = now
            time.sleep(0.02 if self._seems_simulated() or now - began < 1 else 0.5)
        if not self.classes:
            held = [(name, node) for _, node in sorted(self.hosts.items()) for name in self.reports[node].own_classes]
            if not self.config.has_distinct_classes:
                refuse_near_misses(held)
            self.classes = number_names((name for name, _ in held), class_key)[0]
        self._pass_on_notes(sorted(self.hosts))

    def hear_counts(self, counted: Collection[int]) -> None:
        """Ask all devices but those `counted`, now and as they join. A count costs budget, so it is asked for last."""
        self._counted = set(counted)
        nodes = ((client, self._census.nodes[node]) for client, node in self.hosts.items())
        asked = [node for client, node in nodes if self._awaits_count(node, client)]
        deadline = time.monotonic() + self.config.join_timeout
        while asked:
            for node in self._survey():
                if node in asked:
                    self._admit(node)
            asked = [node for node in asked if node.ask_at is not None and node.errors < 2 and node.id in self.online]
            if not asked or time.monotonic() > deadline:
                break
            time.sleep(0.1)

    def refresh(self, grid: Grid, failing: set[int]) -> None:
        """Let late and restarted devices in, without waiting for them."""
        if self.simulation:
            return
        self._survey()
        for node in self._online_nodes():
            if node.id in self.reports and node.id not in self.hosts.values():
                try:
                    self._admit(node, failing)
                except InputError as refusal:
                    self._note_once(str(refusal))
                else:
                    if node.id in self.hosts.values():
                        note(f"{self._title(node)} has joined the run.")
                        self._pass_on_notes(client for client, host in self.hosts.items() if host == node.id)

    def dismiss(self) -> None:
        """Tell the devices that the run is over, so that their trainers end now, and not after idling."""
        if warm := [node for node, report in self.reports.items() if report.stays_warm and node in self.online]:
            self._census.say_farewell(warm)

    def _query_for(self, node: Node) -> NodeQuery:
        known = tuple(filter(None, self.fingerprints.values()))
        return self._query.model_copy(update={"fingerprints": known, "count_for": node.count_for})

    def _awaits_count(self, node: Node, client: int) -> bool:
        """Asks for it, where that is still to do."""
        report = self.reports[node.id]
        if self._counted is None or client in self._counted or client in self.counts or not report.own_fingerprint:
            return False
        if node.count_for is None:
            node.count_for, node.ask_at = client, 0.0
        return node.ask_at is not None

    def _survey(self) -> list[Node]:
        """Returns the nodes that have just described themselves."""
        for node in self._census.look():
            if node.id in self.hosts.values():
                note(f"{self._title(node)} has restarted or reconnected.")
        self.online = self._census.online
        self._census.ask(self._may_take_part)
        described = []
        for node, answer in self._census.answers():
            if isinstance(answer, str):
                cause = f"{self._title(node)} could not answer: {answer!r}"
                if node.errors > 1 and self._seems_simulated():
                    raise RunError(cause)  # a device may be mended while we wait, but a simulated node will not
                note(cause)
                continue
            if answer.own_count and node.count_for is not None:
                self.counts[node.count_for], node.count_for = answer.own_count, None
            answer.own_count = None  # it makes no new report
            if answer != self.reports.get(node.id) or node.id not in self.hosts.values():
                self.reports[node.id] = answer
                self.hosts = {client: host for client, host in self.hosts.items() if host != node.id}
                described.append(node)
        return described

    def _online_nodes(self) -> list[Node]:
        return [self._census.nodes[node] for node in sorted(self.online)]

    def _may_take_part(self, node: Node) -> bool:
        return not (self._chosen and node.registered_name) or node.name.casefold() in self._chosen

    def _unheard(self) -> list[Node]:
        """Online, and yet to say who they are. Any of them may turn out to have another's partition-id."""
        nodes = self._online_nodes()
        return [node for node in nodes if node.report is None and node.errors < 2 and self._may_take_part(node)]

    def _seems_simulated(self) -> bool:
        """Until a node has answered, the only sign is that Flower loaded Ray."""
        return bool(self.simulation) if self.reports else "ray" in sys.modules

    def _is_complete(self) -> bool:
        if simulation := self.simulation:
            return len(self.reports) == simulation.simulated_nodes
        return len(self.hosts) == self.config.num_clients and not self._unheard()

    def _client_of(self, node: Node) -> int | None:
        partition_id = self.reports[node.id].partition_id
        if not self._chosen:
            return partition_id
        return self._chosen.get((node.name or _plain_name(partition_id)).casefold())

    def _admit(self, node: Node, failing: Iterable[int] = ()) -> None:
        report = self.reports[node.id]
        if report.simulated_nodes and self._chosen:
            raise InputError(
                "devices names real devices, but this is a simulation. Reach them with --superlink NAME, or leave "
                f"the key out and set num-clients = {self.config.num_clients}."
            )
        client = self._client_of(node)
        is_spare = client is None if self._chosen else (client or 0) >= self.config.num_clients
        if is_spare and not report.simulated_nodes:
            return
        if problem := self._objection(report, client):
            self._census.ask_later(node)  # in case it is mended
            if client is not None:
                self._refusals[client] = f"refused: {problem}"
            raise InputError(f"{self._title(node)}{REFUSED}{problem}")
        assert client is not None
        if client in self.hosts:
            self._check_succession(self._census.nodes[self.hosts[client]], node, client, client in failing)
        if not report.simulated_nodes:
            self.fingerprints[client] = report.own_fingerprint
        if self._awaits_count(node, client):
            return
        self.hosts[client] = node.id
        if not report.simulated_nodes:
            name = node.name or _plain_name(report.partition_id)
            is_taken = any(name == known for other, known in self._names.items() if other != client)
            self._names[client] = f"{name} ({client})" if is_taken else name

    def _check_succession(self, host: Node, node: Node, client: int, is_failing: bool) -> None:
        """Without authentication a restarted device has a new node id, and its old one seems online for a minute."""
        if host.name == node.name and (host.id not in self.online or (is_failing and not host.registered_name)):
            return
        claim = f"the name {node.name}" if self._chosen else f"partition-id {client}"
        pair = f"{host.label} and {node.label}" if host.name != node.name else f"nodes {host.id} and {node.id}"
        raise InputError(f"{self._title(node)} is refused: {pair} both have {claim}. Give each device its own.")

    def _objection(self, report: NodeReport, client: int | None) -> str:
        if report.problem:
            return printable(report.problem[:_LONGEST_NOTE]) if not report.simulated_nodes else report.problem
        if report.version != fedflower.__version__:
            return f"It runs fedflower {report.version}, and the server {fedflower.__version__}."
        if self.config.device == "cuda" and not report.has_cuda:
            remedy = " or give the clients GPUs with --federation-config" if report.simulated_nodes else ""
            return f"device = cuda, but it has no GPU. Set device = auto or cpu{remedy}. {report.gpu_problem}".strip()
        positions = zip(report.own_classes, positions_among(self.classes, report.own_classes), strict=True)
        if unknown := [name for name, position in positions if self.classes and position < 0]:
            return f"It has the unknown class {unknown[0]!r}. The run's classes are {', '.join(self.classes):.300}."
        if self.fingerprints.get(client or 0, report.own_fingerprint) != report.own_fingerprint:
            return "Its data differs from the data that the run began with. Restore it, or start a new run."
        return ""

    def _title(self, node: Node) -> str:
        if node.report and node.report.simulated_nodes:
            return "A simulated node"
        if node.report is None or node.report.partition_id is None:
            return f"Device {node.name}" if node.name else f"Node {node.id}"
        place = f"partition-id {node.report.partition_id}"
        return f"Device {node.name} ({place})" if node.name else f"The device with {place} (node {node.id})"

    def _pass_on_notes(self, clients: Iterable[int]) -> None:
        """What nodes say of their GPU and their own data, once for all that say the same."""
        speakers: dict[str, list[str]] = {}
        for client in clients:
            report, notes = self.reports[self.hosts[client]], []
            if report.gpu_problem and (report.gpu_ids or not report.simulated_nodes):
                notes.append(f"Training is on the CPU. {report.gpu_problem}")
            for text in [*notes, *report.own_notes[:_MOST_NOTES]]:
                speakers.setdefault(printable(text[:_LONGEST_NOTE]), []).append(self._names.get(client, "the workers"))
        for text, names in speakers.items():
            self._note_once(f"On {first_few(dict.fromkeys(names))}: {text}")

    def _note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            note(text)

    def _absent(self) -> list[int]:
        return [client for client in range(self.config.num_clients) if client not in self.hosts]

    def _remind(self) -> None:
        if self._seems_simulated():
            note("Waiting for Ray's workers.")
        elif unheard := self._unheard():
            note(f"Waiting for an answer from {first_few(node.label for node in unheard)} (online, but slow to start).")
        elif self._chosen:
            note(f"Waiting for {first_few(self._names[client] for client in self._absent())}.{self._near_name()}")
        else:
            note(f"Waiting for devices with partition-id {first_few(self._absent())}.")

    def _near_name(self) -> str:
        idle = [node.name for node in self._online_nodes() if node.name.casefold() not in self._chosen]
        return next(filter(None, (did_you_mean(self._names[client], idle) for client in self._absent())), "")

    def _go_on_without_the_rest(self) -> None:
        config, absent = self.config, self._absent()
        if self.simulation:
            raise RunError(f"The simulated nodes did not all answer in join-timeout = {config.join_timeout:g} s.")
        facts = []
        silent = [node for node in self._online_nodes() if node.report is None and self._may_take_part(node)]
        if silent:
            facts.append(f"no answer has come from {first_few(node.label for node in silent)} (online)")
        if absent and self._chosen:
            facts.append(f"the run lacks {first_few(self._names[client] for client in absent)}")
        elif absent:
            facts.append(f"no {'other ' if silent else ''}device has partition-id {first_few(absent)}")
        text = f"After join-timeout = {config.join_timeout:g} s, {', and '.join(facts)}."
        text += (self._near_name() if self._chosen else "") + (f" {_SLOW_START}" if silent else "")
        if len(self.hosts) < max(1, config.quorum * config.num_clients):
            fewer = "name fewer devices" if self._chosen else f"lower num-clients = {config.num_clients}"
            raise RunError(f"{text} {'Raise join-timeout' if silent else 'Start them'}, or {fewer}.")
        note(f"{text} The run starts without them; they can join later.")


def _plain_name(partition_id: int | None) -> str:
    """The name that `fleet init --devices N` gives a device."""
    return f"device-{partition_id}"
