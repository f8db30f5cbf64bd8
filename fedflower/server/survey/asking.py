"""Puts a survey's questions to the sites. Every site must answer, since each has a row in the result."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from flwr.serverapp import Grid
from pydantic import BaseModel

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
from fedflower.server.totals import total_of
from fedflower.strategies import Model, slot_key, to_record
from fedflower.strategies.transport.channel import Answers, Channel, Payload
from fedflower.strategies.transport.traffic import TrafficMeter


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
        strategy = experiment.build_strategy(self.fleet)
        job = job_of(load_run(folder), self.fleet, strategy)
        config = ConfigRecord({"job": job.model_dump_json(), REQUEST: request.model_dump_json()})
        meter = TrafficMeter(strategy, 1, experiment.model_bytes)
        self.channel = Channel(self.fleet, self.fleet.windowed(grid), 1, config, meter)
        self.test_rows: Callable[[int], np.ndarray] = self.own_test_rows
        """Each client's rows of the server's test images."""

    def own_test_rows(self, client: int) -> np.ndarray:
        assert self.dataset is not None
        if self.dataset.test_owners is None:
            owner = 0 if len(self.clients) == 1 else NO_OWNER
            return np.arange(len(self.dataset.test or ()) if client == owner else 0)
        return np.flatnonzero(self.dataset.test_owners == client)

    def ask(self, question: str, records: Mapping[str, Model], clients: Sequence[int] | None = None) -> Answers:
        """The first model goes along with any `records`, unless the question is about no model."""
        model = {} if question in (FACTS, TOKENS, BLIND) else {"arrays": self.experiment.first_model}
        exchange = self.channel.exchange(self.clients if clients is None else clients)
        return self.channel.ask(exchange, question, self.payload({**model, **records}))

    def payload(self, records: Mapping[str, Model]) -> Payload:
        shared = {name: to_record(arrays) for name, arrays in records.items() if arrays}
        validation = self.experiment.inputs.validation

        def for_batch(batch: list[int]) -> RecordDict:
            content = RecordDict({**shared})
            for slot, client in enumerate(batch) if self.dataset else ():
                held_out = {"validation": validation[client]} if validation else {}
                content[slot_key(HELD_OUT, slot)] = to_record(held_out | {"test": self.test_rows(client)})
            return content

        return for_batch

    def total(self, question: str, given: Model) -> Model:
        first = self.experiment.first_model
        payload = self.payload({"arrays": first, GIVEN: given})
        return total_of(self.fleet, self.channel, self.clients, question, payload, first, given)[0]

    def sums(self, is_balanced: bool) -> Model:
        """The totals of a ridge head, with the weights of its classes."""
        weights = np.ones(len(self.experiment.classes))
        given = {"class_weights": balancing_weights(self.total(COUNTS, {})["counts"]) if is_balanced else weights}
        return self.total(SUMS, given) | given
