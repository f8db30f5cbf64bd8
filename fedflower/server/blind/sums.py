"""The server's side of a masked sum. It notes who took part in each step before it begins the next.

A resumed run so goes on with the same sum, for which the devices repeat their answers. No update is ever masked again.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from flwr.app import RecordDict

from fedflower.base.errors import ProtocolError, RunError
from fedflower.blind.journal import Journal
from fedflower.blind.statements import Wire
from fedflower.blind.summing import Advert, Adverts, ByPeer, Survivors, Topic, shortfall, threshold, unmasked
from fedflower.protocol import blind
from fedflower.runs.checkpoint import checkpoint_folder
from fedflower.strategies import Layout, Model, QuorumError, from_record, part_of, to_record, with_part
from fedflower.strategies.result import Replies
from fedflower.strategies.transport.channel import Channel, Payload

Told = TypeVar("Told", bound=Wire)
_NOTES = "notes"


class ThresholdError(QuorumError):
    """Too few clients are left for a sum to be opened. Its message ends with what to do."""


class _Routed(Wire):
    by_sender: dict[int, ByPeer]


@dataclass(frozen=True)
class Summed:
    words: Model
    """It is empty where the sum has failed, and `quorum = 0` lets the run go on."""
    replies: Replies


def journal_for(run_folder: Path, server_round: int) -> Journal:
    return Journal(checkpoint_folder(run_folder) / "blind", server_round)


class MaskedSum:
    def __init__(
        self,
        channel: Channel,
        run_folder: Path,
        question: str,
        inputs: bytes,
        clients: Sequence[int],
        may_fail: bool = False,
    ) -> None:
        """With `may_fail`, `quorum = 0` lets the run go on without this sum."""
        self._may_fail = may_fail
        self._channel, self._question, self._clients = channel, question, list(clients)
        self._topic = Topic(round=channel.server_round, name=question, inputs=inputs)
        self._journal = journal_for(run_folder, channel.server_round)
        self._metrics: dict[int, Mapping[str, float]] = {}
        self._failures: dict[int, str] = {}

    def add_up(
        self, payload: Payload, take: Callable[[int, dict[str, Any]], None] | None = None, is_servers: bool = True
    ) -> Summed:
        """`take` gets each masked answer, and must put on disk what it needs of it."""
        try:
            adverts = Adverts.from_array(self._noted("adverts", self._advertise)[blind.CONTENT])
            routed = _Routed.from_array(self._noted("shares", lambda: self._share_keys(adverts))[blind.CONTENT])
            total = self._noted("total", lambda: self._collect(adverts, routed, payload, take, is_servers))
            words = self._noted("opened", lambda: self._open(adverts, total))
        except ThresholdError as error:
            if self._channel.fleet.quorum or not self._may_fail:
                raise
            failures = {client: self._failures.get(client, str(error).splitlines()[0]) for client in self._clients}
            return Summed({}, Replies({}, failures))
        failures = {client: why for client, why in self._failures.items() if client not in self._metrics}
        return Summed(words, Replies(self._metrics, dict(sorted(failures.items()))))

    def _noted(self, step: str, take: Callable[[], Model]) -> Model:
        name = f"{self._question}.{step}"
        if (stored := self._journal.read(name)) is None:
            stored = take()
            notes = json.dumps([list(self._metrics.items()), list(self._failures.items())])
            self._journal.write(name, stored | {_NOTES: np.frombuffer(notes.encode(), np.uint8)})
        else:
            self._metrics, self._failures = map(dict, json.loads(stored.pop(_NOTES).tobytes()))
        return stored

    def _advertise(self) -> Model:
        adverts = self._ask(blind.ADVERTISE, self._clients, lambda client: None, Advert)
        self._check(adverts, adverts)
        return {blind.CONTENT: Adverts(by_client=adverts).to_array()}

    def _share_keys(self, adverts: Adverts) -> Model:
        told = self._ask(blind.SHARE_KEYS, adverts.by_client, lambda client: adverts, ByPeer)
        whole = {client: each for client, each in told.items() if each.by_peer.keys() == adverts.by_client.keys()}
        self._check(adverts.by_client, whole)
        return {blind.CONTENT: _Routed(by_sender=whole).to_array()}

    def _collect(
        self,
        adverts: Adverts,
        routed: _Routed,
        payload: Payload,
        take: Callable[[int, dict[str, Any]], None] | None,
        is_servers: bool,
    ) -> Model:
        def with_shares(clients: list[int]) -> RecordDict:
            received = ByPeer(by_peer={sender: each.by_peer[clients[0]] for sender, each in routed.by_sender.items()})
            return self._with_record(payload(clients), received)

        exchange, total = self._channel.exchange(routed.by_sender), Model()
        exchange.quorum = 0
        for client, answer in self._channel.ask(exchange, self._question, with_shares, is_servers, singly=True):
            words = dict(sorted(part_of(answer, blind.MASKED).items()))
            if not words or (total and Layout.of(words) != Layout.of(total)):
                raise RunError(f"The masked answer of {self._channel.fleet.describe([client])} has another shape.")
            total = {name: total[name] + array if total else array.copy() for name, array in words.items()}
            if take:
                take(client, with_part(answer, blind.MASKED, {}))
        outcome = exchange.outcome()
        self._metrics, self._failures = (
            {c: dict(m) for c, m in outcome.metrics.items()},
            self._failures | dict(outcome.failures),
        )
        self._check(adverts.by_client, self._metrics)
        return total

    def _open(self, adverts: Adverts, total: Model) -> Model:
        survivors, needed = Survivors(clients=tuple(self._metrics)), threshold(len(adverts.by_client))
        confirmed = self._ask(blind.CONFIRM, survivors.clients, lambda client: survivors, ByPeer)
        signatures = {client: each.by_peer[client] for client, each in confirmed.items() if client in each.by_peer}
        self._check_helpers(signatures, needed)
        signed = survivors.model_copy(update={"signatures": signatures})
        revealed = self._ask(blind.REVEAL, signatures, lambda client: signed, ByPeer)
        self._check_helpers(revealed, needed)
        try:
            return unmasked(
                {name: a.copy() for name, a in total.items()}, adverts.by_client, survivors.clients, revealed
            )
        except ProtocolError as error:
            raise RunError(f"Round {self._topic.round}: {error}. Nothing of that round was used.") from None

    def _ask(
        self, step: str, clients: Collection[int], content: Callable[[int], Wire | None], kind: type[Told]
    ) -> dict[int, Told]:
        exchange, told = self._channel.exchange(clients), {}
        exchange.quorum = 0
        asking = self._channel.ask(
            exchange, step, lambda c: self._with_record(RecordDict(), content(c[0])), singly=True
        )
        for client, answer in asking:
            try:
                told[client] = kind.from_array(answer.get("answer"))
            except ProtocolError as error:
                self._failures[client] = str(error)
        self._failures |= exchange.outcome().failures
        return told

    def _with_record(self, content: RecordDict, own: Wire | None) -> RecordDict:
        arrays = from_record(content.array_records[blind.BLIND]) if blind.BLIND in content else {}
        arrays |= {blind.TOPIC: self._topic.to_array()} | ({} if own is None else {blind.CONTENT: own.to_array()})
        content[blind.BLIND] = to_record(arrays)
        return content

    def _check(self, adverts: Mapping[int, Advert], clients: Collection[int]) -> None:
        """A sum that the run would not use must not be opened either."""
        whole = self._channel.exchange(self._clients)
        whole.settle(Replies(dict.fromkeys(clients, {}), self._failures))  # noqa: RUF024
        whole.check_quorum()
        if lack := shortfall(adverts, clients):
            self._give_up(lack)

    def _check_helpers(self, clients: Collection[int], needed: int) -> None:
        if len(clients) < needed:
            self._give_up(f"opening the masked sum needs {needed} sites, and {len(clients)} have helped")

    def _give_up(self, lack: str) -> None:
        fleet, failures = self._channel.fleet, self._failures
        common = [why for why, _ in Counter(failures.values()).most_common(3)]
        causes = "; ".join(f"{why} ({fleet.describe([c for c in failures if failures[c] == why])})" for why in common)
        if not (failures or (self._may_fail and len(self._clients) < fleet.num_clients)):
            remedy = "Such a run cannot be hidden. Start a new one with blind-server = off."
        elif not failures:
            remedy = "Let more clients take part. With --set quorum=0, a resumed run passes over such a round."
        elif self._may_fail:
            remedy = "Resume the run when they are back. With --set quorum=0, it passes over such a round."
        else:
            remedy = "The run cannot do without this sum. Resume it when they are back, or start a new one."
        told = f"Round {self._topic.round}: {lack}, so nothing was revealed." + f" Causes: {causes}." * bool(causes)
        raise ThresholdError(f"{told}\n{remedy}", next(iter(common), ""))
