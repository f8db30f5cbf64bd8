"""Answer train and evaluate messages, for each client in them. One client's failure spares the others."""

import errno
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from flwr.app import MetricRecord, RecordDict, UserConfig

from fedflower.base.errors import InputError
from fedflower.client.deadline import DeadlineExceeded, deadline
from fedflower.client.equipment import Equipment
from fedflower.client.visit import StorageError, Visit
from fedflower.protocol.messages import HAS_STATE, TEST_TALLY, VALIDATION_TALLY, Job
from fedflower.strategies import Layout, Model, ReplyWriter, clients_of, defect, from_record, starting_model
from fedflower.training.scoring import tally

_MACHINE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM, errno.EROFS, errno.EMFILE, errno.ENFILE)


class Client:
    """Answers a node's messages, and owns all that is kept from one to the next."""

    def __init__(self, node_config: UserConfig) -> None:
        self.node_config = node_config
        self._job_text = ""
        self._equipment: Equipment | None = None

    def train(self, content: RecordDict) -> RecordDict:
        reply, clients = ReplyWriter(content), clients_of(content)
        job, is_chain = self._job(content), bool(content.config_records["config"].get("chained"))
        handed_on: Model | None = None
        for cohort in self._cohorts(job, len(clients), is_chain):
            with _sparing_the_others(reply, cohort, job):
                equipment, began = self._equipped(job), time.perf_counter()
                visits = [Visit(equipment, content, slot, self.node_config, handed_on) for slot in cohort]
                tasks = [visit.task() for visit in visits]
                for visit, task in zip(visits, tasks, strict=True):
                    visit.pay_for(task)
                mixing = (time.perf_counter() - began) / len(cohort)
                for visit, trained in zip(visits, equipment.worker.train_cohort(tasks), strict=True):
                    sent = visit.finish(trained, reply.content)
                    if is_chain and np.isfinite(trained.metrics.get("train_loss", 0)):
                        model = cast(Model, sent)
                        is_sound = not defect(model, Layout.of(model))
                        handed_on = {name: array.copy() for name, array in model.items()} if is_sound else handed_on
                    metrics = {**trained.metrics, **visit.turn.metrics, "seconds_mixing": mixing}
                    metrics = {name: float(value) for name, value in metrics.items()} | {HAS_STATE: visit.has_state}
                    with StorageError.around():
                        reply.add(visit.slot, MetricRecord({**metrics}), sent)
        return reply.content

    def evaluate(self, content: RecordDict) -> RecordDict:
        reply, job = ReplyWriter(content), self._job(content)
        scores = cast(list[str], content.config_records["config"]["scores"])
        for slot in range(len(clients_of(content))):
            with _sparing_the_others(reply, [slot], job):
                equipment, metrics = self._equipped(job), {"num-examples": 0.0}
                visit, worker = Visit(equipment, content, slot, self.node_config), equipment.worker
                if {"global", "validation"} & set(scores):
                    shared = content.array_records.get("global")
                    worker.network.load(starting_model(content, slot) if shared is None else from_record(shared))
                if "global" in scores and (test := worker.dataset.test):
                    metrics |= tally(worker.network, worker.data(test, worker.test_rows)).to_metrics(TEST_TALLY)
                    metrics["num-examples"] = len(worker.test_rows)
                if "validation" in scores and len(rows := equipment.own_validation_rows):
                    data = worker.data(worker.dataset.train, rows)
                    metrics |= tally(worker.network, data).to_metrics(VALIDATION_TALLY)
                if "personalised" in scores:
                    metrics |= worker.score_personalised(visit.task())
                reply.add(slot, MetricRecord({**metrics}))
        return reply.content

    def _job(self, content: RecordDict) -> Job:
        """Parsed once for all messages of a run."""
        if (text := str(content.config_records["config"]["job"])) != self._job_text:
            self._parsed, self._job_text, self._equipment = Job.model_validate_json(text), text, None
        return self._parsed

    def _equipped(self, job: Job) -> Equipment:
        self._equipment = self._equipment or Equipment(job, self.node_config)
        return self._equipment

    def _cohorts(self, job: Job, slots: int, is_chain: bool) -> Iterator[Sequence[int]]:
        done = 0
        while done < slots:
            size = self._equipment.worker.cohort_size if self._equipment and not is_chain else 1
            yield range(done, min(done + size, slots))
            done += size


@contextmanager
def _sparing_the_others(reply: ReplyWriter, slots: Sequence[int], job: Job) -> Iterator[None]:
    try:
        with deadline(job.config.client_timeout * len(slots)):
            yield
        return
    except (InputError, DeadlineExceeded, StorageError, FloatingPointError) as error:
        reason, by_host = str(error), isinstance(error, StorageError)
    except Exception as error:
        traceback.print_exc()
        reason, by_host = f"{type(error).__name__}: {error}", _is_the_machines(error)
    for slot in slots:
        reply.fail(slot, " ".join(reason.split()), by_host)


def _is_the_machines(error: Exception) -> bool:
    is_out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
    return is_out_of_memory or getattr(error, "errno", None) in _MACHINE_ERRORS or "CUDA error" in str(error)
