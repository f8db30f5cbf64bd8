"""Answer train and evaluate messages, for each client in them. One client's failure spares the others."""

import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import cast

import numpy as np
import torch
from flwr.app import ConfigRecord, MetricRecord, RecordDict, UserConfig

from fedflower.base.errors import InputError
from fedflower.client.deadline import DeadlineExceeded, deadline
from fedflower.client.node import own_dataset, state_folder
from fedflower.data import load_dataset, relabel
from fedflower.experiment.worker import Task, Worker
from fedflower.models.architectures import Architecture
from fedflower.models.network import Network
from fedflower.protocol.messages import HAS_STATE, STATE, TASK, Job
from fedflower.runs.client_states import ClientStates
from fedflower.strategies import (
    Layout,
    Model,
    ReplyWriter,
    clients_of,
    defect,
    from_record,
    slot_key,
    starting_model,
    to_record,
)
from fedflower.training.device import keep_freed_memory, training_device


@lru_cache(maxsize=1)
def _worker(job: str, own_data: str) -> Worker:
    """Lasts across messages in a Ray worker. A device starts a new process for each."""
    parsed = Job.model_validate_json(job)
    config = parsed.config
    torch.set_num_threads(config.threads)
    keep_freed_memory()
    if own_data:
        own = own_dataset(own_data, config, parsed.image_size, parsed.server_has_test)
        dataset = replace(relabel(own, parsed.classes), fingerprint=own.fingerprint)  # as it told the server
    else:
        dataset = load_dataset(config)
    architecture = Architecture.of(config.replace(input_size=parsed.input_size), len(parsed.classes), parsed.image_size)
    network = Network(architecture.build(), architecture, parsed.fast_path, training_device(config), config.precision)
    return Worker(config, network, dataset, parsed.mean, parsed.std)


class Request:
    def __init__(self, content: RecordDict, node_config: UserConfig) -> None:
        self.content, self.node_config = content, node_config
        self.record = content.config_records["config"]
        self.job = Job.model_validate_json(str(self.record["job"]))
        self.server_round = cast(int, self.record["server-round"])
        self.reply = ReplyWriter(content)
        self._previous_in_chain: Model | None = None

    @property
    def worker(self) -> Worker:
        return _worker(str(self.record["job"]), str(self.node_config.get("dataset", "")))

    def answer(self, serve: Callable[["Request", int, int], None]) -> RecordDict:
        seconds = self.job.config.client_timeout
        for slot, client in enumerate(clients_of(self.content)):
            try:
                with deadline(seconds):
                    serve(self, slot, client)
            except (InputError, DeadlineExceeded) as error:
                self.reply.fail(slot, " ".join(str(error).split()))
            except Exception as error:
                traceback.print_exc()
                self.reply.fail(slot, " ".join(f"{type(error).__name__}: {error}".split()))
        return self.reply.content

    def train(self, slot: int, client: int) -> None:
        worker, began = self.worker, time.perf_counter()
        model = self._previous_in_chain or starting_model(self.content, slot)
        mixed = time.perf_counter()
        task = self._task(slot, client, model)
        loaded = time.perf_counter()
        outcome = worker.train(task)
        seconds = {"seconds_mixing": mixed - began, "seconds_training": time.perf_counter() - loaded}
        is_sound = np.isfinite(outcome.metrics["train_loss"])
        if self.record.get("chained") and is_sound and not defect(outcome.model, Layout.of(model)):
            self._previous_in_chain = {name: array.copy() for name, array in outcome.model.items()}
        if outcome.state:
            self._store_state(slot, client, outcome.state)
        metrics = {**outcome.metrics, **seconds, HAS_STATE: int(bool(outcome.state))}
        self.reply.add(slot, MetricRecord({**metrics}), outcome.model)

    def evaluate(self, slot: int, client: int) -> None:
        scores, worker, metrics = cast(list[str], self.record["scores"]), self.worker, {"num-examples": 0.0}
        self._check_data(slot)
        if "global" in scores and len(worker.test_rows):
            records = self.content.array_records
            worker.network.load(from_record(records["global" if "global" in records else "arrays"]))
            metrics["test_loss"], metrics["test_accuracy"] = worker.score_test()
            metrics["num-examples"] = len(worker.test_rows)
        if "personalised" in scores:
            metrics |= worker.score_personalised(self._task(slot, client, starting_model(self.content, slot)))
        self.reply.add(slot, MetricRecord({**metrics}))

    def _instructions(self, slot: int) -> ConfigRecord:
        return self.content.config_records[slot_key(TASK, slot)]

    def _check_data(self, slot: int) -> None:
        if self._instructions(slot)["fingerprint"] != self.worker.dataset.fingerprint:
            raise InputError("its data differs from the data that the run began with")

    def _task(self, slot: int, client: int, model: Model) -> Task:
        self._check_data(slot)
        instructions = self._instructions(slot)
        if "rows" in instructions:
            rows = np.frombuffer(cast(bytes, instructions["rows"]), "<i8")
        else:
            rows = np.arange(len(self.worker.dataset.train))
        if (states := self._states(slot)) is None:
            state = from_record(self.content.array_records[slot_key(STATE, slot)])
        else:
            state = states.load(client, cast(int, instructions["state-round"]))
        return Task(client, self.server_round, rows, model, state)

    def _states(self, slot: int) -> ClientStates | None:
        """None where the state travels in the message, as on a Ray cluster."""
        if slot_key(STATE, slot) in self.content:
            return None
        shared = self._instructions(slot).get("state-folder")
        return ClientStates(Path(str(shared)) if shared else state_folder(self.node_config, self.job.run_id))

    def _store_state(self, slot: int, client: int, state: Model) -> None:
        if (states := self._states(slot)) is None:
            self.reply.content[slot_key(STATE, slot)] = to_record(state)
            return
        # The server may never count this round, so the last one that it counted stays, as does the checkpoint's.
        keep = [cast(int, self._instructions(slot)[key]) for key in ("state-round", "checkpoint-round")]
        states.prune(client, self.server_round, keep)
        states.save(client, self.server_round, state)


class Client:
    """Answers a node's messages, and owns all that is kept from one to the next."""

    def __init__(self, node_config: UserConfig) -> None:
        self.node_config = node_config

    def train(self, content: RecordDict) -> RecordDict:
        return Request(content, self.node_config).answer(Request.train)

    def evaluate(self, content: RecordDict) -> RecordDict:
        return Request(content, self.node_config).answer(Request.evaluate)
