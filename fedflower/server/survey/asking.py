"""Puts a survey's questions to the sites. Every site must answer, since each has a row in the result."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from pydantic import BaseModel

from fedflower.base.errors import RunError
from fedflower.data.dataset import NO_OWNER
from fedflower.experiment.preparation import Experiment
from fedflower.protocol.ridge import COUNTS, GIVEN, SUMS
from fedflower.protocol.survey import BLIND, FACTS, HELD_OUT, REQUEST, TOKENS
from fedflower.ridge.sums import balancing_weights
from fedflower.runs.checkpoint import Checkpoint
from fedflower.runs.reader import load_run
from fedflower.server.hosted_fleet import HostedFleet
from fedflower.server.roster import Roster
from fedflower.server.run import job_of
from fedflower.server.totals import Total
from fedflower.strategies import Model, QuorumError, slot_key, to_record
from fedflower.strategies.transport.exchange import Exchange
from fedflower.strategies.transport.traffic import TrafficMeter
from fedflower.strategies.transport.windowed_grid import LazyMessages

Answers = Iterator[tuple[int, dict[str, Any]]]


class Sites:
    def __init__(
        self,
        grid: Grid,
        folder: Path,
        experiment: Experiment,
        roster: Roster,
        checkpoint: Checkpoint,
        request: BaseModel,
    ) -> None:
        self.grid, self.experiment, self.dataset = grid, experiment, experiment.inputs.dataset
        self.fleet = HostedFleet(experiment, roster, folder, checkpoint)
        self.clients = range(self.fleet.num_clients)
        self.names = [name or str(client) for client, name in enumerate(self.fleet.names)]
        self._strategy = experiment.build_strategy(self.fleet)
        job = job_of(load_run(folder), self.fleet, self._strategy)
        self._config = {"job": job.model_dump_json(), REQUEST: request.model_dump_json()}
        self.test_rows: Callable[[int], np.ndarray] = self.own_test_rows
        """Each client's rows of the server's test images."""

    def own_test_rows(self, client: int) -> np.ndarray:
        assert self.dataset is not None
        if self.dataset.test_owners is None:
            return np.arange(len(self.dataset.test or ()) if client == NO_OWNER else 0)
        return np.flatnonzero(self.dataset.test_owners == client)

    def ask(self, question: str, records: Mapping[str, Model], clients: Sequence[int] | None = None) -> Answers:
        """The first model goes along with any `records`, unless the question is about no model."""
        model = {} if question in (FACTS, TOKENS, BLIND) else {"arrays": self.experiment.first_model}
        exchange, messages = self.prepare(question, {**model, **records}, clients)
        return self.answers(exchange, self.fleet.windowed(self.grid).send_and_receive(LazyMessages(messages)))

    def prepare(
        self, question: str, records: Mapping[str, Model], clients: Sequence[int] | None = None
    ) -> tuple[Exchange, Iterator[Message]]:
        shared = {name: to_record(arrays) for name, arrays in records.items() if arrays}
        validation = self.experiment.inputs.validation

        def payload(batch: list[int]) -> RecordDict:
            content = RecordDict({**shared})
            for slot, client in enumerate(batch) if self.dataset else ():
                held_out = {"validation": validation[client]} if validation else {}
                content[slot_key(HELD_OUT, slot)] = to_record(held_out | {"test": self.test_rows(client)})
            return content

        meter = TrafficMeter(self._strategy, 1, self.experiment.model_bytes)
        exchange = Exchange(self.fleet, 1, self.clients if clients is None else clients, meter)
        config = ConfigRecord({**self._config, "question": question})
        return exchange, exchange.messages(MessageType.EVALUATE, config, payload, is_servers=True)

    def answers(self, exchange: Exchange, replies: Iterable[Message]) -> Answers:
        try:
            yield from exchange.answers(replies)
        except QuorumError:
            failures = exchange.outcome().failures
            cause = next(iter(failures.values()))
            raise RunError(f"No answer came from {self.fleet.describe(list(failures))}: {cause}") from None

    def total(self, question: str, given: Model) -> Model:
        total = Total(self.fleet)
        for client, answer in self.ask(question, {GIVEN: given}):
            total.add(client, answer)
        return total.arrays

    def sums(self, is_balanced: bool) -> Model:
        """The totals of a ridge head, with the weights of its classes."""
        weights = np.ones(len(self.experiment.classes))
        given = {"class_weights": balancing_weights(self.total(COUNTS, {})["counts"]) if is_balanced else weights}
        return self.total(SUMS, given) | given
