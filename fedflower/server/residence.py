"""Gossip whose models stay in the workers. The server sends rows of the matrix, and gets sums and samples back."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedflower.base.patches import WORKER
from fedflower.protocol.messages import Job
from fedflower.protocol.residence import RESIDENT, TOTALS, Answer, Order
from fedflower.server.hosted_fleet import HostedFleet, HostError
from fedflower.strategies import Gossip, Layout, Model, from_record
from fedflower.strategies.arrays import squared_distance
from fedflower.strategies.transport.exchange import Exchange
from fedflower.strategies.transport.messages import Mixture, pack_rows, reply_file
from fedflower.strategies.transport.records import arrays_in


class ModelsLost(HostError):
    def __init__(self) -> None:
        super().__init__("a worker that held clients' models was lost")


class Residence:
    """Each worker is the home of a stretch of clients. The store asks for their models when something needs them."""

    def __init__(self, grid: Grid, strategy: Gossip, fleet: HostedFleet, job: Job, borders: Sequence[int]) -> None:
        self._strategy, self._fleet, self._store, self._job = strategy, fleet, fleet.store, job
        self._grid, self._borders = fleet.windowed(grid), list(borders)
        self.homes = list(map(range, borders, borders[1:]))
        self._last_rounds = [0] * len(self.homes)
        self._has_moved_in = False
        self._counters: dict[int, np.ndarray] = {}
        self._beside_the_weights = Layout(tuple(entry for entry in job.layout.entries if entry[0] != "weights"))

    def rooms(self, device_share: float) -> list[int]:
        """The bytes that each worker has for models, beside what its training needs."""
        facts = {"device_share": device_share, "cohort_size": self._fleet.cohort_size}
        return [Answer.read(reply).room for reply in self._tell_all(lambda home: self._order("measure", home, **facts))]

    def messages(self, exchange: Exchange, config: ConfigRecord) -> Iterator[Message]:
        if not self._has_moved_in:
            self._move_in()
        number, present = exchange.server_round, exchange.present
        rows = (
            {} if self._store.is_shared else {client: self._strategy.checked_row(client, number) for client in present}
        )
        places = self._show(rows) if rows and len(self.homes) > 1 else []

        def payload(clients: list[int]) -> RecordDict:
            content = pack_rows([rows[c] for c in clients]) if rows else self._strategy.payload(number, clients)
            counters = {
                client: np.max([self._counters[source] for source in rows.get(client, [[client]])[0]], axis=0).tolist()
                for client in (clients if self._counters else ())
            }
            content.update(self._order("train", self._home_of(clients[0]), places=places, counters=counters))
            return content

        groups = ((self._node(home), [c for c in present if c in clients]) for home, clients in enumerate(self.homes))
        return exchange.messages(MessageType.TRAIN, config, payload, batches=[each for each in groups if each[1]])

    def combine(self, exchange: Exchange, replies: Iterable[Message]) -> Model | None:
        number, fleet, replies = exchange.server_round, self._fleet, list(replies)
        contents = [reply.content for reply in replies if not reply.has_error()]
        answers = [Answer.read(content) for content in contents]
        if any(answer.is_lost for answer in answers):
            raise ModelsLost
        stayed = self._job.layout.nbytes - self._beside_the_weights.nbytes
        updates = [update for update, _ in exchange.updates(replies, self._beside_the_weights, stayed=stayed)]
        counted = [update.client for update in updates]
        assert counted == [client for answer in answers for client in answer.counted]
        for answer in answers:
            self._last_rounds[answer.home] = number
        if not counted:
            return None

        totals = [(a, from_record(arrays_in(c)[TOTALS])) for a, c in zip(answers, contents, strict=True) if a.counted]
        samples = {c: sent["samples"][c - self._borders[a.home]] for a, sent in totals for c in a.counted}
        for client, sample in samples.items():
            fleet.on_sample(number, client, sample)
        fleet.samples |= {client: sample.copy() for client, sample in samples.items()}
        self._counters |= {update.client: update.model["counters"] for update in updates if self._counters}
        self._store.fall_behind(self._write_to_the_store)
        for client in sorted({*fleet.config.kept_clients} & {*counted}) if number in fleet.config.kept_rounds else ():
            fleet.on_model(number, client, self._store.read(client))

        mean, spread = _mean_and_spread(totals)
        self._strategy.note_answers(counted, spread / len(counted))
        counters = {"counters": np.max([self._counters[c] for c in counted], axis=0)} if self._counters else {}
        return {"weights": mean, **counters}

    def _move_in(self) -> None:
        store, fleet, clients = self._store, self._fleet, range(self._fleet.num_clients)

        def content(home: int) -> RecordDict:
            order = self._order("move in", home, first_model_only=store.is_shared)
            return RecordDict({"store": store.reference(), **order})

        self._tell_all(content)
        rows = [0 if store.is_shared else client for client in clients]
        samples = {row: fleet.sample_of(row) for row in set(rows)}
        fleet.samples = {client: samples[row] for client, row in enumerate(rows)}
        if self._beside_the_weights.entries:
            counters = {row: store.read(row)["counters"].copy() for row in set(rows)}
            self._counters = {client: counters[row] for client, row in enumerate(rows)}
        self._has_moved_in = True

    def _show(self, rows: Mapping[int, Mixture]) -> list[str]:
        """Have each worker show the models that are mixed in another. Returns where they do."""
        crosses = np.zeros(self._fleet.num_clients, dtype=bool)
        for client, (sources, _) in rows.items():
            home = self.homes[self._home_of(client)]
            crosses[sources[(sources < home.start) | (sources >= home.stop)]] = True
        shown = [[client for client in home if crosses[client]] for home in self.homes]
        replies = self._tell_all(lambda home: self._order("show", home, shown=shown[home]))
        return [Answer.read(reply).place for reply in replies]

    def _write_to_the_store(self, folder_reference: ConfigRecord) -> None:
        def content(home: int) -> RecordDict:
            counters = {client: self._counters[client].tolist() for client in self.homes[home] if self._counters}
            return RecordDict({"store": folder_reference, **self._order("write", home, counters=counters)})

        began = time.perf_counter()
        for home, reply in zip(self.homes, self._tell_all(content), strict=True):
            file = reply_file(reply, self._store.folder, self._job.layout)
            assert file is not None
            for slot, client in enumerate(home):
                self._store.write(client, file.read(slot))
            file.delete()
        self._fleet.seconds_to_store = time.perf_counter() - began

    def _order(self, step: Any, home: int, **facts: Any) -> RecordDict:
        order = Order(step=step, home=home, borders=self._borders, last_round=self._last_rounds[home], **facts)
        return RecordDict({RESIDENT: order.record(), WORKER: ConfigRecord({"number": home})})

    def _tell_all(self, content_for: Callable[[int], RecordDict]) -> list[RecordDict]:
        messages = []
        for home in range(len(self.homes)):
            content = content_for(home)
            content["config"] = ConfigRecord({"job": self._job.model_dump_json()})
            self._fleet.frozen.attach(content, by_reference=True)
            messages.append(Message(content, self._node(home), MessageType.QUERY))
        replies = list(self._grid.send_and_receive(messages))
        for reply in replies:
            if reply.has_error():
                raise HostError(f"a worker broke down ({' '.join(str(reply.error.reason).split())[-300:]})")
            if Answer.read(reply.content).is_lost:
                raise ModelsLost
        return [reply.content for reply in replies]

    def _home_of(self, client: int) -> int:
        return int(np.searchsorted(self._borders, client, side="right")) - 1

    def _node(self, home: int) -> int:
        hosts = self._fleet.roster.hosts
        return hosts[home % len(hosts)]


def _mean_and_spread(totals: Sequence[tuple[Answer, Model]]) -> tuple[np.ndarray, float]:
    """The spread around the whole mean is that around each worker's own, and that of those means."""
    spread = sum(answer.spread for answer, _ in totals)
    if "mean" in totals[0][1]:
        return totals[0][1]["mean"], spread
    mean = sum(sent["sum"] for _, sent in totals) / sum(len(answer.counted) for answer, _ in totals)
    for answer, sent in totals:
        count = len(answer.counted)
        spread += count * squared_distance({"": sent["sum"] / count}, {"": np.asarray(mean)})
    return np.asarray(mean), spread
