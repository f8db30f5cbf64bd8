"""One round trip to a set of clients: who was asked, who answered, and why the others did not."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from flwr.app import ConfigRecord, Message, MessageType, MetricRecord, RecordDict

from .arrays import Layout, Model, defect, from_record, model_bytes
from .fleet import Fleet
from .messages import Encoded, array_bytes, encoded_reply, reply_file, slot_key

EXAMPLES = "num-examples"
DROPPED_OUT = "dropped out (simulated)"
_SIMULATED_CRASH = "<class '"  # how Flower begins the reason when a Ray worker dies or raises


class QuorumError(RuntimeError):
    """Too few clients answered."""

    def __init__(self, message: str, commonest_cause: str) -> None:
        super().__init__(message)
        self.commonest_cause = commonest_cause


@dataclass(frozen=True)
class Update:
    client: int
    model: Model
    examples: float


@dataclass(frozen=True)
class Traffic:
    """Bytes that the algorithm needs in a round. A party's figure adds what it sends and what it receives."""

    per_client: int  # the mean over those that took part
    busiest_client: int
    server: int
    total: int  # each transfer once
    uploaded: int | None = None  # by all clients, each message once


class Exchange:
    def __init__(self, fleet: Fleet, server_round: int, message_type: str, asked: Sequence[int]) -> None:
        self.fleet = fleet
        self.server_round = server_round
        self.message_type = message_type
        self.asked = list(asked)
        self.metrics: dict[int, dict[str, float]] = {}
        self.relayed_bytes = 0
        self.uploads: dict[int, int] = {}
        """The bytes of each accepted model, as it travelled."""
        self.decode: Callable[[int, Encoded], Model] | None = None
        """Reads a client's compressed reply."""
        dropouts = fleet.dropouts(server_round)
        self._reasons = {client: DROPPED_OUT for client in asked if client in dropouts}
        self._batches: dict[str, tuple[int, list[int]]] = {}

    @property
    def answered(self) -> list[int]:
        return list(self.metrics)

    @property
    def failures(self) -> dict[int, str]:
        return {client: self._reasons.get(client, "no reply") for client in self.asked if client not in self.metrics}

    def messages(self, config: ConfigRecord, payload: Callable[[list[int]], RecordDict]) -> Iterator[Message]:
        present = [client for client in self.asked if client not in self._reasons]
        for index, (node, clients) in enumerate(self.fleet.batches(present)):
            if node is None:
                self._reasons.update({client: self.fleet.why_absent(client) for client in clients})
                continue
            content = payload(clients)
            content["config"] = ConfigRecord({**config, "server-round": self.server_round, "clients": clients})
            for slot, client in enumerate(clients):
                self.fleet.attach(content, slot, client)
            group = f"{self.server_round}/{index}"
            self._batches[group] = index, clients
            self.relayed_bytes += array_bytes(content)
            yield Message(content, node, self.message_type, group_id=group)

    def to_json(self) -> dict[str, Any]:
        """How a finished round went."""
        by_client: dict[str, dict[int, Any]] = {
            "metrics": self.metrics,
            "uploads": self.uploads,
            "_reasons": self._reasons,
        }
        return {"round": self.server_round, "asked": self.asked} | {k: list(v.items()) for k, v in by_client.items()}

    @classmethod
    def from_json(cls, fleet: Fleet, stored: dict[str, Any]) -> Self:
        exchange = cls(fleet, stored["round"], MessageType.TRAIN, stored["asked"])
        vars(exchange).update({name: dict(stored[name]) for name in ("metrics", "uploads", "_reasons")})
        return exchange

    def updates(self, replies: Iterable[Message], layout: Layout) -> Iterator[Update]:
        """The sound models among the replies, in client order."""
        for clients, content in self._contents(replies):
            file = reply_file(content, self.fleet.store.folder, layout) if self.fleet.shares_disk else None
            for slot, client, metrics in self._slots(clients, content):
                try:
                    record = content.array_records.get(slot_key("arrays", slot))
                    if (encoded := encoded_reply(content, slot)) and self.decode:
                        model = self.decode(client, encoded)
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
                self.metrics[client] = metrics
                self.uploads[client] = self.uploads.get(client, 0) + model_bytes(encoded.payload if encoded else model)
                self.fleet.accept(self.server_round, client, model, content, slot)
                yield Update(client, model, metrics.get(EXAMPLES, 1))
            if file:
                file.delete()

    def collect_metrics(self, replies: Iterable[Message]) -> None:
        for clients, content in self._contents(replies):
            self.metrics.update({client: metrics for _, client, metrics in self._slots(clients, content)})

    def mean_metrics(self) -> MetricRecord:
        """Each metric's mean, weighted by examples. A personalised score counts each client once."""
        means = MetricRecord()
        for name in sorted({name for metrics in self.metrics.values() for name in metrics} - {EXAMPLES}):
            reports = [metrics for metrics in self.metrics.values() if name in metrics]
            weights = [1 if name.startswith("personalised") else metrics.get(EXAMPLES, 1) for metrics in reports]
            if total := sum(weights):
                means[name] = sum(w * metrics[name] for w, metrics in zip(weights, reports, strict=True)) / total
        return means

    def check_quorum(self) -> None:
        needed = math.ceil(self.fleet.quorum * len(self.asked) - 1e-9)
        if len(self.metrics) < needed:
            failures = self.failures
            common = [reason for reason, _ in Counter(failures.values()).most_common(3)]
            causes = (f"{why} ({self.fleet.describe([c for c in failures if failures[c] == why])})" for why in common)
            raise QuorumError(
                f"Round {self.server_round}: {len(self.metrics)} of {len(self.asked)} clients answered, and the "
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
                self.relayed_bytes += array_bytes(reply.content)
                yield clients, reply.content

    def _slots(self, clients: list[int], content: RecordDict) -> Iterator[tuple[int, int, dict[str, float]]]:
        for slot, client in enumerate(clients):
            failure = content.config_records.get(slot_key("failure", slot))
            record = content.metric_records.get(slot_key("metrics", slot), MetricRecord())
            metrics = {name: value for name, value in record.items() if not isinstance(value, list)}
            if failure is not None:
                self._reasons[client] = _brief(str(failure.get("reason")))
                if failure.get("by-host"):
                    self.fleet.host_failed(self._reasons[client])
            elif not all(map(math.isfinite, metrics.values())) or metrics.get(EXAMPLES, 0) < 0:
                self._reasons[client] = "NaN, infinity or a negative count in the metrics"
            else:
                yield slot, client, metrics


def _brief(reason: str) -> str:
    """Flower's reasons can hold a whole traceback, whose last line says most."""
    lines = [line.strip() for line in reason.splitlines() if line.strip()]
    return (lines[-1] if lines else "unknown error")[:400]
