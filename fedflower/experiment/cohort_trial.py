"""Choose a cohort's size from memory, and try it against single clients before a run relies on it."""

import copy
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedflower.experiment.cohorts import bytes_per_client
from fedflower.experiment.worker import Task, Worker
from fedflower.training.device import has_lost_its_gpu

LARGEST_COHORT = 64  # a larger one gains little, and balances badly
_MEMORY_SHARE = 0.5  # the rest is for stored models, images and the server's scoring
_COMPARED_STEPS, _TIMED_STEPS = 2, 8
_TIMED_ALONE = 3
_LEAST_GAIN = 1.1
# Rounding leaves far less, except where Adam scales up a gradient that is all rounding. A wrong step leaves about 1.
TOLERANCE = {"float64": 1e-6, "float32": 0.05, "bf16": 0.4}


@dataclass(frozen=True)
class CohortChoice:
    size: int
    reason: str


def choose_cohort(worker: Worker, clients: int, free_bytes: float) -> CohortChoice:
    """The cohort for a worker that gets `clients` clients in a round, and has `free_bytes` on its device."""
    if clients < 2:
        return CohortChoice(1, "each worker has only one client in a round, or memory for no more")
    size = fitting_cohort(worker, clients, free_bytes)
    while size > 1:
        try:
            return _verdict(worker, size)
        except torch.OutOfMemoryError:
            size = even_size(clients, size // 2)
        except RuntimeError as error:
            if has_lost_its_gpu():
                raise
            return CohortChoice(1, f"a trial of {size} together raised {' '.join(str(error).split()):.200}")
        torch.cuda.empty_cache()
    return CohortChoice(1, "the memory holds no more")


def fitting_cohort(worker: Worker, clients: int, free_bytes: float) -> int:
    fitting = int(_MEMORY_SHARE * free_bytes // bytes_per_client(worker.network, worker.config.batch_size))
    return even_size(clients, max(1, min(fitting, LARGEST_COHORT)))


def distance_between(worker: Worker, reference: Worker) -> float:
    """How far one client ends from where it does on `reference`, relative to its update."""
    (task,) = trial_tasks(reference, 1, _COMPARED_STEPS)
    found, expected = (_variant(each, 1, _COMPARED_STEPS).train(task).model["weights"] for each in (worker, reference))
    return relative_distance(found, expected, task.model["weights"])


def disagreement(worker: Worker, size: int) -> float:
    """How far a cohort's first and last clients end from where they would alone, relative to their updates."""
    together, tasks = _variant(worker, size, _COMPARED_STEPS), trial_tasks(worker, size, _COMPARED_STEPS)
    found = [trained.model["weights"] for trained in together.train_cohort(tasks)]
    return max(
        relative_distance(found[index], together.train(tasks[index]).model["weights"], tasks[index].model["weights"])
        for index in (0, -1)
    )


def seconds_per_step(worker: Worker, size: int) -> float:
    """One client's time for a step, in cohorts of `size`, with its share of loading and unloading."""
    tasks = trial_tasks(worker, size if size > 1 else _TIMED_ALONE, _TIMED_STEPS)
    list(_variant(worker, size, 1).train_cohort(tasks))  # the first step sets the kernels up
    began = time.perf_counter()
    list(_variant(worker, size, _TIMED_STEPS).train_cohort(tasks))
    return (time.perf_counter() - began) / len(tasks) / _TIMED_STEPS


def relative_distance(found: np.ndarray, expected: np.ndarray, start: np.ndarray) -> float:
    """Infinite where either is not finite."""
    distance = float(np.linalg.norm(found - expected) / (np.linalg.norm(expected - start) or 1))
    return distance if math.isfinite(distance) else math.inf


def trial_tasks(worker: Worker, clients: int, steps: int) -> Sequence[Task]:
    """Clients with different images, who all start from the weights that the network now holds."""
    model = {name: array.copy() for name, array in worker.network.arrays().items()}
    rows = np.arange(clients * steps * worker.config.batch_size).reshape(clients, -1) % len(worker.dataset.train)
    return [Task(client, 1, own, model, {}) for client, own in enumerate(rows)]


def even_size(clients: int, largest: int) -> int:
    """The size at which a round's cohorts are alike."""
    return math.ceil(clients / math.ceil(clients / largest))


def _verdict(worker: Worker, size: int) -> CohortChoice:
    if (distance := disagreement(worker, size)) > TOLERANCE[worker.config.precision]:
        return CohortChoice(1, f"in a trial, {size} together differed from single clients by {distance:.1%} of a step")
    gain = seconds_per_step(worker, 1) / seconds_per_step(worker, size)
    if gain < _LEAST_GAIN:
        return CohortChoice(1, f"in a trial, {size} together were only {gain:.2f} times as fast")
    return CohortChoice(size, f"in a trial, they agreed with single clients and were {gain:.1f} times as fast")


def _variant(worker: Worker, size: int, steps: int) -> Worker:
    variant = copy.copy(worker)
    variant.config = worker.config.replace(local_steps=steps, eval_clients=False, faulty_clients="")
    variant.cohort_size = size
    return variant
