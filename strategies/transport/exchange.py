"""One round trip to a set of clients: who was asked, who answered, and why the others did not."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict

from ..arrays import Layout, Model, defect, from_record, model_bytes
from ..fleet import Fleet
from ..result import EXAMPLES, Replies, Update
from .messages import Encoded, are_sound, encoded_reply, reply_file, slot_key
from .records import arrays_in, configs_in, metrics_in
from .traffic import Delivery, TrafficMeter

DROPPED_OUT = "dropped out (simulated)"
_SIMULATED_CRASH = "<class '"  # how Flower begins the reason when a Ray worker dies or raises


class QuorumError(RuntimeError):
    """Too few clients answered."""

    def __init__(self, message: str, commonest_cause: str) -> None:
        super().__init__(message)
        self.commonest_cause = commonest_cause


class Exchange:
    """Send its `messages`, and read the replies as `updates`, `answers` or `scores`. Scores count as no traffic."""

    def __init__(self, fleet: Fleet, server_round: int, asked: Sequence[int], meter: TrafficMeter) -> None:
        self.fleet, self.server_round, self.asked, self._meter = fleet, server_round, list(asked), meter
        self.quorum, dropouts = fleet.quorum, fleet.dropouts(server_round)
        self._metrics: dict[int, Mapping[str, float]] = {}
        self._reasons = {client: DROPPED_OUT for client in asked if client in dropouts}
        self.present = [client for client in self.asked if client not in dropouts]
        self._batches: dict[str, tuple[int, list[int]]] = {}
        self._deliveries: dict[int, Delivery] = {}

    def messages(
        self,
        kind: str,
        config: ConfigRecord,
        payload: Callable[[list[int]], RecordDict],
        is_servers: bool = False,
        batches: Iterable[tuple[int | None, list[int]]] | None = None,
    ) -> Iterator[Message]:
        """With `is_servers`, no model in the payload is a neighbour's. `batches` take the place of the fleet's."""
        for index, (node, clients) in enumerate(self.fleet.batches(self.present) if batches is None else batches):
            if node is None:
                self._reasons.update({client: self.fleet.why_absent(client) for client in clients})
                continue
            content = payload(clients)
            if "scores" not in config:
                self._deliveries |= self._meter.deliveries(content, clients, is_servers)
            content["config"] = ConfigRecord({**config, "server-round": self.server_round, "clients": clients})
            for slot, client in enumerate(clients):
                self.fleet.attach(content, slot, client)
            group = f"{self.server_round}/{index}"
            self._batches[group] = index, clients
            self._meter.relay(content)
            yield Message(content, node, kind, group_id=group)

    def updates(
        self,
        replies: Iterable[Message],
        layout: Layout,
        decode: Callable[[int, Encoded], Model] | None = None,
        stayed: int = 0,
    ) -> Iterator[tuple[Update, Encoded | None]]:
        """The sound models in client order, each with what it travelled as. Too few of them end in a QuorumError.

        `stayed` is the size of what a worker has kept of each model. A device would have sent it.
        """
        for clients, content in self._contents(replies):
            file = reply_file(content, self.fleet.store.folder, layout) if self.fleet.shares_disk else None
            for slot, client, metrics in self._slots(clients, content):
                try:
                    record = arrays_in(content).get(slot_key("arrays", slot))
                    if (encoded := encoded_reply(content, slot)) and decode:
                        model = decode(client, encoded)
                    else:
                        model = from_record(record) if record is not None else file.read(slot) if file else {}
                    problem = defect(model, layout)
                except OSError as error:
                    self.fleet.host_failed(problem := f"unreadable model: {error}")
                except (ValueError, TypeError, LookupError, EOFError) as error:
                    problem = f"unreadable model: {error}"
                if problem:
                    self._reasons[client] = problem
                    continue
                self._metrics[client] = metrics
                upload = stayed + model_bytes(encoded.payload if encoded else model)
                self._meter.count(client, self._deliveries[client], upload)
                self.fleet.delivered(client)
                self.fleet.accept(self.server_round, client, model, content, slot)
                yield Update(client, model, metrics.get(EXAMPLES, 1), metrics), encoded
            if file:
                file.delete()
        self.check_quorum()

    def answers(self, replies: Iterable[Message]) -> Iterator[tuple[int, dict[str, Any]]]:
        for clients, content in self._contents(replies):
            for slot, client, metrics in self._slots(clients, content):
                record = arrays_in(content).get(slot_key("answer", slot))
                arrays = {} if record is None else from_record(record)
                if problem := defect(arrays, Layout.of(arrays)):
                    self._reasons[client] = problem
                    continue
                self._metrics[client] = metrics
                self._meter.count(client, self._deliveries[client], model_bytes(arrays), is_for_the_server=True)
                self.fleet.delivered(client)
                yield client, {**metrics, **arrays}
        self.check_quorum()

    def scores(self, replies: Iterable[Message]) -> Replies:
        for clients, content in self._contents(replies):
            self._metrics.update({client: metrics for _, client, metrics in self._slots(clients, content)})
        return self.outcome()

    def singly(self) -> Iterator[tuple[int | None, list[int]]]:
        """Batches of one client each."""
        return (batch for client in self.present for batch in self.fleet.batches([client]))

    def settle(self, outcome: Replies) -> None:
        """Its clients have answered in other exchanges."""
        self._metrics = dict(outcome.metrics)
        self._reasons |= outcome.failures

    def outcome(self) -> Replies:
        silent = (client for client in self.asked if client not in self._metrics)
        failures = {client: self._reasons.get(client, "no reply") for client in silent}
        return Replies(MappingProxyType(dict(self._metrics)), MappingProxyType(failures))

    def check_quorum(self) -> None:
        asked = len(set(self.asked))
        if len(self._metrics) < (needed := math.ceil(self.quorum * asked - 1e-9)):
            failures = self.outcome().failures
            common = [reason for reason, _ in Counter(failures.values()).most_common(3)]
            causes = (f"{why} ({self.fleet.describe([c for c in failures if failures[c] == why])})" for why in common)
            raise QuorumError(
                f"Round {self.server_round}: {len(self._metrics)} of {asked} clients answered, and the "
                f"quorum is {needed}. Causes: {'; '.join(causes)}.",
                common[0],
            )

    def _contents(self, replies: Iterable[Message]) -> Iterator[tuple[list[int], RecordDict]]:
        if isinstance(replies, Sequence):  # a stock Grid returns them in order of arrival
            replies = sorted(replies, key=lambda reply: self._batches.get(reply.metadata.group_id, (-1,))[0])
        for reply in replies:
            _, clients = self._batches.pop(reply.metadata.group_id, (0, []))
            if reply.has_error():
                self._reasons.update(dict.fromkeys(clients, _brief(reply.error.reason or f"error {reply.error.code}")))
                if (reply.error.reason or "").startswith(_SIMULATED_CRASH):
                    self.fleet.host_failed(f"a worker broke down: {_brief(reply.error.reason or '')}")
            else:
                self._meter.relay(reply.content)
                yield clients, reply.content

    def _slots(self, clients: list[int], content: RecordDict) -> Iterator[tuple[int, int, Mapping[str, float]]]:
        for slot, client in enumerate(clients):
            failure = configs_in(content).get(slot_key("failure", slot))
            record = metrics_in(content).get(slot_key("metrics", slot), MetricRecord())
            metrics = {name: value for name, value in record.items() if not isinstance(value, list)}
            if failure is not None:
                self._reasons[client] = _brief(str(failure.get("reason")))
                if failure.get("by-host"):
                    self.fleet.host_failed(self._reasons[client])
            elif not are_sound(metrics):
                self._reasons[client] = "NaN, infinity or a negative count in the metrics"
            else:
                self.fleet.heard_from(client)
                yield slot, client, MappingProxyType(metrics)


def _brief(reason: str) -> str:
    """Flower's reasons can hold a whole traceback, whose last line says most."""
    lines = [line.strip() for line in reason.splitlines() if line.strip()]
    return (lines[-1] if lines else "unknown error")[:400]
