"""What a run will need: memory, disk, traffic and time."""

import math
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedflower.base import machine
from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.experiment.cohorts import activation_bytes, bytes_per_client, why_one_at_a_time
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.preparation import Experiment
from fedflower.experiment.worker import Task, Worker
from fedflower.strategies.aggregators import Mean
from fedflower.training.device import free_gpu_memory, set_up_process, training_device

# Memory that no model adds to, counted as in benchmarks/memory.py.
_FLOWER_AND_RAY_BYTES = 1.5e9
_IDLE_WORKER_BYTES = 0.5e9
_PRIVATE_STEP_BYTES = 0.4e9  # a gradient for each of several images
_MOST_WORKERS_PER_GPU = 8
_LARGEST_TRIED_COHORT = 8
_ROUND_LATENCY_SECONDS = 0.15
_COPY_BYTES_PER_SECOND = 5e9


def clients_per_round(config: Config) -> int:
    return int(
        config.deciding_settings().get("clients-per-round", config.num_clients)
        if config.traits.samples_clients
        else config.num_clients
    )


@dataclass(frozen=True)
class Placement:
    """How a simulation uses this machine."""

    workers: int
    gpus: int
    memory_bytes: float
    most_workers: int  # that memory allows

    @property
    def gpu_share(self) -> float:
        """Rounded down, since Ray counts in ten-thousandths and the shares of one GPU must not exceed it."""
        return math.floor(1e4 / math.ceil(self.workers / self.gpus)) / 1e4 if self.gpus else 0.0


def on_its_device(inputs: Inputs) -> Experiment:
    """An experiment whose trial runs where its workers will."""
    return Experiment.prepare(inputs, inputs.classes, training_device(inputs.config).type)


def place(experiment: Experiment) -> Placement:
    """Plan as many workers as cores, clients and memory allow, and refuse a run that cannot fit."""
    config, size = experiment.config, max(experiment.model_bytes, experiment.network.flat.nbytes)
    free_on_gpus = free_gpu_memory() if training_device(config).type == "cuda" else []
    gpus, cohort = len(free_on_gpus), _given_cohort_size(experiment)
    batch = min(config.batch_size, max(map(len, experiment.inputs.training_rows)))
    per_image = 1.5 * activation_bytes(experiment.network)
    models = size * 10.0 + 3 * experiment.state_bytes + (cohort - 1) * (3 * size + 2 * experiment.state_bytes)
    if config.transport == "arrays":  # three messages per worker, each copied by Flower and Ray
        models += 6 * max(
            64e6, cohort * (size * (1 + experiment.cost.most_models_received) + 2 * experiment.state_bytes)
        )
    models += _PRIVATE_STEP_BYTES * (config.dp_level == "image")
    training = batch * per_image if cohort == 1 else cohort * bytes_per_client(experiment.network, batch)
    per_worker = _IDLE_WORKER_BYTES + models + (0 if gpus else training)
    fixed, available = _FLOWER_AND_RAY_BYTES + 12 * size, machine.available_memory()

    fitting = int((available - fixed) // per_worker)
    most, useful = fitting, math.ceil(experiment.cost.clients_at_once / cohort)
    if gpus:
        free = min(free_on_gpus)
        per_gpu = int(0.8 * free // (_IDLE_WORKER_BYTES + models + training))
        if gpus * per_gpu < max(1, config.workers):
            smaller = f"A smaller {'cohort-size' if cohort > 1 else 'batch-size'} or model"
            remedy = f"workers = {gpus * per_gpu}" if per_gpu else smaller
            raise InputError(f"The run does not fit in the {machine.in_bytes(free)} free on a GPU. {remedy} would fit.")
        most = min(most, gpus * min(per_gpu, _MOST_WORKERS_PER_GPU))
        if config.cohort_size != 1 and _suits_cohorts(experiment):  # a cohort fills a GPU, where processes take turns
            useful = min(useful, gpus)
    workers = config.workers or max(1, min(machine.cores() // config.threads, useful, most))
    if workers > fitting:
        largest_batch = int((available - fixed - _IDLE_WORKER_BYTES - models) // per_image)
        remedy = f"batch-size = {largest_batch} on one worker" if largest_batch >= 2 else "Only a smaller model"
        remedy = f"workers = {fitting}" if fitting > 0 else "A smaller cohort-size" if cohort > 1 else remedy
        raise InputError(
            f"The run needs about {machine.in_bytes(fixed + workers * per_worker)} of memory, and "
            f"{machine.in_bytes(available)} is available. {remedy} would fit."
        )
    return Placement(workers, gpus, fixed + workers * per_worker, max(most, workers))


def _suits_cohorts(experiment: Experiment) -> bool:
    return not why_one_at_a_time(experiment.config, experiment.network, experiment.config.traits)


def _given_cohort_size(experiment: Experiment) -> int:
    """1 also where a GPU's worker will choose, since that keeps to the memory that it finds."""
    size = min(experiment.config.cohort_size, experiment.cost.clients_at_once)
    return size if size > 1 and _suits_cohorts(experiment) else 1


def disk_bytes(experiment: Experiment, simulated: bool = True, generations: int | None = None) -> int:
    """By default the run folder at its largest: a round being written, the one before, and the checkpoint's."""
    config, clients = experiment.config, experiment.config.num_clients
    stock = sum(value.nbytes for value in experiment.initial_state.values())
    stored = experiment.cost.stored_bytes
    if generations is None:
        generations = 2 if config.checkpoint_every == 1 and not config.checkpoint_seconds else 3
    active = experiment.cost.clients
    with_state = min(clients, active * config.num_server_rounds)
    between = config.num_server_rounds if config.checkpoint_seconds else config.checkpoint_every
    rewritten = min(with_state, active * between) * (generations - 1) * (config.num_server_rounds > 1)
    states = experiment.state_bytes * (with_state + rewritten) if simulated and generations else 0
    kept = len(config.kept_rounds) * (1 + min(active, len(config.kept_clients))) * stock
    keeps_replies = generations and config.aggregator != Mean.name and not config.traits.uses_graph
    replies = active * experiment.model_bytes if keeps_replies else 0
    return generations * stored + states + kept + (3 + bool(experiment.frozen)) * stock + replies


def check_disk(experiment: Experiment, folder: Path, simulated: bool = True) -> None:
    needed, free = disk_bytes(experiment, simulated), free_disk(folder)
    if needed > free:
        fewer = int(experiment.config.num_clients * free / needed)
        grows_with_clients = experiment.cost.stored_bytes > experiment.model_bytes or experiment.state_bytes
        smaller = (
            f"here, about num-clients = {fewer} would fit" if grows_with_clients and fewer else "or keep fewer models"
        )
        raise InputError(
            f"The run needs about {machine.in_bytes(needed)} of disk, and {folder} has {machine.in_bytes(free)} free. "
            f"Put output-dir on a larger disk; {smaller}."
        )


def free_disk(folder: Path) -> int:
    return shutil.disk_usage(next(place for place in (folder, *folder.resolve().parents) if place.exists())).free


@dataclass(frozen=True)
class Speed:
    seconds_per_trained_image: float
    seconds_per_scored_image: float
    seconds_per_feature: float = 0.0
    """It is paid once for each image, where a frozen backbone's features are used."""

    @classmethod
    def trial(cls, experiment: Experiment) -> "Speed":
        """Time a few steps of the real trainer, with the state of a returning client."""
        inputs, network = experiment.inputs, experiment.network
        assert inputs.dataset is not None
        size, rows = network.architecture.input_size, max(inputs.training_rows, key=len)[: experiment.config.batch_size]
        config = experiment.config.replace(
            local_epochs=1 if size > 64 else 10,
            local_steps=0,
            eval_clients=False,
            eval_samples=max(16, 2**18 // size**2),
            fedala_max_epochs=1,
        )
        set_up_process(config)
        worker = Worker(config, network, inputs.dataset, *inputs.normalization)
        worker.cohort_size = min(_given_cohort_size(experiment), _LARGEST_TRIED_COHORT)
        # Any noise costs the same, and nothing that is trained here is kept.
        tasks = [Task(0, 1, rows, experiment.first_model, {}, noise_multiplier=1.0)] * worker.cohort_size
        try:
            tasks = [replace(tasks[0], server_round=2, state=each.state) for each in worker.train_cohort(tasks)]
            worker.score_test()
            began = time.perf_counter()
            list(worker.train_cohort(tasks))
        except Exception as error:
            raise InputError(
                f"A trial of {config.model} with local-rule = {config.local_rule} raised {error!r}"
            ) from None
        trained = time.perf_counter()
        worker.score_test()
        images = config.local_epochs * len(rows) * len(tasks)
        scored = (time.perf_counter() - trained) / len(worker.test_rows)
        per_feature = (
            worker.features.seconds_per_image(inputs.dataset.train) if worker.features else scored * config.fits_ridge
        )
        return cls((trained - began) / images, scored, per_feature)

    def run_seconds(self, experiment: Experiment, placement: Placement) -> float:
        # The trial had a whole GPU, so workers that share one are not counted as faster.
        workers = min(placement.gpus or placement.workers, placement.workers)
        config, inputs, active = experiment.config, experiment.inputs, experiment.cost.clients
        assert inputs.dataset is not None
        sizes = np.array([len(rows) for rows in inputs.training_rows[: 1 if config.traits.pools_data else None]])
        images = config.local_epochs * sizes.mean()
        if config.local_steps:
            images = config.local_steps * np.minimum(sizes, config.batch_size).mean()
        copies = (8 + experiment.cost.models_received) * experiment.model_bytes + 8 * experiment.state_bytes
        per_client = images * self.seconds_per_trained_image + copies / _COPY_BYTES_PER_SECOND
        test = min(len(inputs.dataset.test or ()), config.eval_samples or math.inf)
        validation = sum(map(len, inputs.validation))
        # Where clients train alone, each one's model is scored. Otherwise some training images are, for the gap.
        scored = config.num_clients * (test + validation) if config.traits.isolated else 1.2 * test + validation
        scored += test * active * config.eval_clients
        scored += config.num_clients * config.personalised_samples * experiment.scores_personalised
        evaluations = (late := min(config.eval_last, config.num_server_rounds)) + math.ceil(
            (config.num_server_rounds - late) / (config.eval_every or config.num_server_rounds)
        )
        cohort = _given_cohort_size(experiment)
        per_round = _ROUND_LATENCY_SECONDS + min(active, cohort * math.ceil(active / cohort / workers)) * per_client
        scorers = 1 if placement.gpus else max(workers, machine.cores() // config.threads)  # the server uses all cores
        once = (sizes.sum() + test + validation) * self.seconds_per_feature / workers
        return (
            once + config.num_server_rounds * per_round + evaluations * scored * self.seconds_per_scored_image / scorers
        )
