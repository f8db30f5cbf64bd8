"""Answer train and evaluate messages, for each client in them. One client's failure spares the others."""

import errno
import os
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from flwr.app import ConfigRecord, MetricRecord, RecordDict, UserConfig

from fedflower.base.errors import InputError
from fedflower.client.causes import cause_of, is_simulated
from fedflower.client.deadline import DeadlineExceeded, deadline
from fedflower.client.loaded_run import LoadedRun
from fedflower.client.questions import answer_to
from fedflower.client.resident_models import ResidentModels
from fedflower.client.resident_orders import ResidentOrders
from fedflower.client.visit import StorageError, Visit
from fedflower.experiment.cohort_trial import choose_cohort
from fedflower.experiment.worker import Task
from fedflower.protocol.messages import HAS_STATE, TASK, TEST_TALLY, VALIDATION_TALLY, Job
from fedflower.protocol.residence import RESIDENT
from fedflower.strategies import Layout, Model, ReplyWriter, clients_of, defect, from_record, starting_model
from fedflower.strategies.arrays import checksum
from fedflower.strategies.transport.records import arrays_in, configs_in
from fedflower.training.device import free_memory, has_lost_its_gpu, is_gpu_fault
from fedflower.training.scoring import classify, tally

_Errors = type[BaseException] | tuple[type[BaseException], ...]

_MACHINE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM, errno.EROFS, errno.EMFILE, errno.ENFILE)


class Client:
    """Answers a node's messages, and owns all that is kept from one to the next."""

    def __init__(self, node_config: UserConfig) -> None:
        self.node_config = node_config
        self._job_text = ""
        self._loaded_run: LoadedRun | None = None
        self._resident_orders: ResidentOrders | None = None
        self._scored_model = ""
        """The checksum of the server's model, for as long as the network holds it."""
        self._has_lost_its_gpu = False

    def train(self, content: RecordDict) -> RecordDict:
        if RESIDENT in content:
            return self.keep_models(content)
        self._train(content, reply := ReplyWriter(content))
        return reply.content

    def keep_models(self, content: RecordDict) -> RecordDict:
        """Any message of a run whose models stay here."""
        run = self._load(self._job(content), content)
        self._resident_orders = self._resident_orders or ResidentOrders(run.worker, self._train)
        with self._watching_the_gpu():
            return self._resident_orders.carry_out(content)

    def try_cohorts(self, content: RecordDict) -> RecordDict:
        question, worker = configs_in(content)["config"], self._load(self._job(content), content).worker
        free_bytes = free_memory(worker.network.device) * cast(float, question["gpu-share"])
        with self._watching_the_gpu():
            choice = choose_cohort(worker, cast(int, question["clients-per-worker"]), free_bytes)
        return RecordDict({"config": ConfigRecord({"size": choice.size, "reason": choice.reason})})

    def classify(self, content: RecordDict) -> RecordDict:
        """The server's own scoring, where the workers have the GPUs. A device tells nothing of single images."""
        job, model = self._job(content), from_record(arrays_in(content)["arrays"])
        question, held = configs_in(content)["config"], self._scored_model
        run = self._load(job, content)
        if run.worker.has_own_data or question["fingerprint"] != run.fingerprint:
            raise InputError("its data differs from the server's")
        worker, rows = run.worker, np.frombuffer(cast(bytes, question["rows"]), "<i8")
        split = worker.dataset.test if question["classify"] == "test" else worker.dataset.train
        assert split is not None
        with self._watching_the_gpu():
            if (wanted := checksum(model)) != held:
                worker.network.load(model)
            self._scored_model = wanted
            loss_sum, classes = classify(worker.network, worker.data(split, rows))
        return RecordDict({"config": ConfigRecord({"loss-sum": loss_sum, "classes": classes.astype("<i8").tobytes()})})

    def answer_question(self, content: RecordDict) -> RecordDict:
        reply, job = ReplyWriter(content), self._job(content)
        question = str(configs_in(content)["config"]["question"])
        for slot in range(len(clients_of(content))):
            with self._sparing_the_others(reply, [slot]), deadline(job.config.client_timeout):
                visit = Visit(self._load(job, content), content, slot, self.node_config)
                reply.add_answer(slot, answer_to(question, visit))
        return reply.content

    def evaluate(self, content: RecordDict) -> RecordDict:
        reply, job = ReplyWriter(content), self._job(content)
        scores = cast(list[str], configs_in(content)["config"]["scores"])
        for slot in range(len(clients_of(content))):
            with self._sparing_the_others(reply, [slot]), deadline(job.config.client_timeout):
                run, metrics = self._load(job, content), {"num-examples": 0.0}
                visit, worker = Visit(run, content, slot, self.node_config), run.worker
                if {"global", "validation"} & set(scores):
                    shared = arrays_in(content).get("global")
                    worker.network.load(starting_model(content, slot) if shared is None else from_record(shared))
                if "global" in scores and (test := worker.dataset.test):
                    metrics |= tally(worker.network, worker.data(test, worker.test_rows)).to_metrics(TEST_TALLY)
                    metrics["num-examples"] = len(worker.test_rows)
                if "validation" in scores and len(rows := visit.validation_rows):
                    data = worker.data(worker.dataset.train, rows)
                    metrics |= tally(worker.network, data).to_metrics(VALIDATION_TALLY)
                if "personalised" in scores:
                    metrics |= worker.score_personalised(visit.task())
                reply.add(slot, MetricRecord({**metrics}))
        return reply.content

    def _train(self, content: RecordDict, reply: ReplyWriter, resident: ResidentModels | None = None) -> None:
        slots = range(len(clients_of(content)))
        job, is_chain = self._job(content), bool(configs_in(content)["config"].get("chained"))
        size = 1 if is_chain else cast(int, configs_in(content).get(TASK, ConfigRecord()).get("cohort-size", 1))
        handed_on: Model | None = None
        for cohort in (slots[start : start + size] for start in slots[::size]):
            with self._sparing_the_others(reply, cohort), deadline(job.config.client_timeout * len(cohort)):
                run, began = self._load(job, content), time.perf_counter()
                run.worker.cohort_size = size
                tasks = self._tasks(run, content, cohort, reply, handed_on, resident)
                mixing = (time.perf_counter() - began) / len(cohort) + (resident.seconds_per_mix if resident else 0)
                for visit, trained in zip(tasks, run.worker.train_cohort(list(tasks.values())), strict=True):
                    with self._sparing_the_others(reply, [visit.slot], Exception):
                        sent = visit.finish(trained, reply.content)
                        if is_chain and np.isfinite(trained.metrics.get("train_loss", 0)):
                            handed_on = _sound_copy(cast(Model, sent)) or handed_on
                        metrics = {**trained.metrics, **visit.turn.metrics, "seconds_mixing": mixing}
                        metrics = {name: float(value) for name, value in metrics.items()}
                        with StorageError.around():
                            reply.add(visit.slot, MetricRecord({**metrics, HAS_STATE: visit.has_state}), sent)

    def _job(self, content: RecordDict) -> Job:
        """Parsed once for all messages of a run."""
        if self._has_lost_its_gpu:
            # Its last reply gave the cause. Ray starts a new worker for this message, and a device a new trainer.
            os._exit(1)
        if (text := str(configs_in(content)["config"]["job"])) != self._job_text:
            self._parsed, self._job_text, self._loaded_run = Job.model_validate_json(text), text, None
            self._resident_orders, self._scored_model = None, ""
        return self._parsed

    def _load(self, job: Job, content: RecordDict) -> LoadedRun:
        self._scored_model = ""
        self._loaded_run = self._loaded_run or LoadedRun(job, self.node_config, content)
        return self._loaded_run

    def _tasks(
        self,
        run: LoadedRun,
        content: RecordDict,
        slots: range,
        reply: ReplyWriter,
        handed_on: Model | None,
        resident: ResidentModels | None,
    ) -> dict[Visit, Task]:
        """The tasks of the clients that can start."""
        tasks = {}
        for slot in slots:
            with self._sparing_the_others(reply, [slot], Exception):
                start = resident.start_of(clients_of(content)[slot]) if resident else (handed_on, None)
                visit = Visit(run, content, slot, self.node_config, *start)
                task = visit.task()
                visit.turn.metrics |= visit.pay(len(task.rows))
                tasks[visit] = task
        return tasks

    @contextmanager
    def _watching_the_gpu(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            self._has_lost_its_gpu = has_lost_its_gpu()
            raise

    @contextmanager
    def _sparing_the_others(
        self, reply: ReplyWriter, slots: Sequence[int], caught: _Errors = (Exception, DeadlineExceeded)
    ) -> Iterator[None]:
        try:
            yield
        except caught as error:
            reason, by_host = str(error), isinstance(error, StorageError)
            if not isinstance(error, InputError | DeadlineExceeded | StorageError | FloatingPointError):
                self._has_lost_its_gpu = has_lost_its_gpu()
                reason, by_host = f"{type(error).__name__}: {error}", self._has_lost_its_gpu or _is_the_machines(error)
                if is_simulated():
                    traceback.print_exc()
            if not (is_simulated() or isinstance(error, DeadlineExceeded)):
                reason = cause_of(error)
            for slot in slots:
                if not reply.has_answered(slot):
                    reply.fail(slot, " ".join(reason.split()), by_host)


def _sound_copy(model: Model) -> Model | None:
    return None if defect(model, Layout.of(model)) else {name: array.copy() for name, array in model.items()}


def _is_the_machines(error: BaseException) -> bool:
    is_out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
    return is_out_of_memory or getattr(error, "errno", None) in _MACHINE_ERRORS or is_gpu_fault(error)
