"""What a run will need: memory, disk, traffic and time."""

import math
import shutil
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from fedflower.base import machine
from fedflower.base.errors import InputError
from fedflower.base.patches import uses_own_ray
from fedflower.config import Config
from fedflower.experiment.cohort_trial import LARGEST_COHORT, even_size
from fedflower.experiment.cohorts import activation_bytes, bytes_per_client
from fedflower.experiment.gpu_trial import tried_on_the_gpu
from fedflower.experiment.preparation import Experiment
from fedflower.experiment.step_times import StepTimes, given_cohort_size, suits_cohorts
from fedflower.runs.reader import load_run
from fedflower.strategies.aggregators import Mean
from fedflower.training.client_data import scoring_batch_size
from fedflower.training.device import free_gpu_memory, has_gpu, training_device
from fedflower.training.private_trainer import gradient_bytes, images_at_once

# Memory that no model adds to, counted as in benchmarks/memory.py.
_FLOWER_AND_RAY_BYTES = 1.5e9
_IDLE_WORKER_BYTES = 0.5e9
_UNSEEN_GPU_BYTES = 15e9  # a T4's, the smallest that clusters commonly have
_MOST_WORKERS_PER_GPU = 8
_LARGEST_TRIED_COHORT = 8
_ROUND_LATENCY_SECONDS, _SECONDS_PER_VISIT = 0.05, 0.004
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
    unseen_gpu_share: float = 0.0
    """What a worker asks of a cluster's GPUs, where this machine has none."""

    @property
    def gpu_share(self) -> float:
        """Rounded down, since Ray counts in ten-thousandths and the shares of one GPU must not exceed it."""
        share = 1 / math.ceil(self.workers / self.gpus) if self.gpus else self.unseen_gpu_share
        return math.floor(1e4 * share) / 1e4


def place(experiment: Experiment) -> Placement:
    """Plan as many workers as cores, clients and memory allow, and refuse a run that cannot fit."""
    config, free_on_gpus = experiment.config, free_gpu_memory() if _trains_on_a_gpu(experiment.config) else []
    gpus, cohort = len(free_on_gpus), given_cohort_size(experiment)
    most_by_cores = machine.cores() // config.threads
    useful, most = math.ceil(experiment.cost.clients_at_once / cohort), math.inf
    if gpus:
        per_gpu = _workers_on_a_gpu(experiment, cohort, free := min(free_on_gpus))
        if gpus * per_gpu < max(1, config.workers):
            smaller = f"A smaller {'cohort-size' if cohort > 1 else 'batch-size'} or model"
            remedy = f"workers = {gpus * per_gpu}" if per_gpu else smaller
            raise InputError(f"The run does not fit in the {machine.in_bytes(free)} free on a GPU. {remedy} would fit.")
        most = gpus * min(per_gpu, _MOST_WORKERS_PER_GPU)
        # A cohort fills a GPU, where processes take turns. Ray cannot add workers later, so the trial comes first.
        has_a_choice = not config.workers and min(most_by_cores, useful, most) > gpus
        if has_a_choice and _will_use_cohorts(experiment, gpus):
            useful = gpus
    per_worker = _IDLE_WORKER_BYTES + _model_bytes(experiment, cohort)
    per_worker += 0 if gpus else (training := _training_bytes(experiment, cohort, on_a_gpu=False))
    fixed, available = _FLOWER_AND_RAY_BYTES + 12 * _size(experiment), machine.available_memory()
    fitting = int((available - fixed) // per_worker)
    workers = config.workers or max(1, int(min(most_by_cores, useful, most, fitting)))
    if workers > fitting:
        is_by_batch = not gpus and config.dp_level != "image"  # a private step cuts its batch up
        share = (available - fixed - per_worker + training) / training if is_by_batch else 0
        largest_batch = int(share * _batch_size(experiment))
        remedy = f"batch-size = {largest_batch} on one worker" if largest_batch >= 2 else "Only a smaller model"
        remedy = f"workers = {fitting}" if fitting > 0 else "A smaller cohort-size" if cohort > 1 else remedy
        raise InputError(
            f"The run needs about {machine.in_bytes(fixed + workers * per_worker)} of memory, and "
            f"{machine.in_bytes(available)} is available. {remedy} would fit."
        )
    if gpus and not config.cohort_size and suits_cohorts(experiment):
        per_worker = _IDLE_WORKER_BYTES + _model_bytes(experiment, largest_cohort(experiment, workers))
    most_workers = max(int(min(most, fitting)), workers)
    return Placement(workers, gpus, fixed + workers * per_worker, most_workers, _unseen_gpu_share(experiment))


def largest_cohort(experiment: Experiment, workers: int) -> int:
    """The most that half the host's memory allows. A cohort's models and states pass through it all at once."""
    room, clients = machine.available_memory() / 2 / workers, math.ceil(experiment.cost.clients_at_once / workers)
    fitting = (size for size in range(LARGEST_COHORT, 1, -1) if _model_bytes(experiment, size) <= room)
    return even_size(clients, next(fitting, 1))


def _trains_on_a_gpu(config: Config) -> bool:
    """On this machine. A cluster may have the GPUs that `device = cuda` demands elsewhere."""
    return (uses_own_ray() or has_gpu()) and training_device(config).type != "cpu"


def _will_use_cohorts(experiment: Experiment, gpus: int) -> bool:
    config = experiment.config
    if not suits_cohorts(experiment):
        return False
    size = (config.resume and load_run(config.resume).info.get("cohort_size", 1)) or config.cohort_size
    return (size or tried_on_the_gpu(config, largest_cohort(experiment, gpus)).cohort_size) > 1


def _unseen_gpu_share(experiment: Experiment) -> float:
    config = experiment.config
    if uses_own_ray() or config.device == "cpu":
        return 0.0
    if config.cohort_size != 1 and suits_cohorts(experiment):
        return 1.0
    return 1 / max(1, min(_workers_on_a_gpu(experiment, 1, _UNSEEN_GPU_BYTES), _MOST_WORKERS_PER_GPU))


def _workers_on_a_gpu(experiment: Experiment, cohort: int, free_bytes: float) -> int:
    needed = _IDLE_WORKER_BYTES + _model_bytes(experiment, cohort) + _training_bytes(experiment, cohort, on_a_gpu=True)
    return int(0.8 * free_bytes // needed)


def _model_bytes(experiment: Experiment, cohort: int) -> float:
    """A worker's copies of models and states."""
    size, state = _size(experiment), experiment.state_bytes
    copies = size * 10.0 + 3 * state + (cohort - 1) * (3 * size + 2 * state)
    if experiment.config.transport == "arrays":  # three messages per worker, each copied by Flower and Ray
        copies += 6 * max(64e6, cohort * (size * (1 + experiment.cost.most_models_received) + 2 * state))
    return copies


def _training_bytes(experiment: Experiment, cohort: int, on_a_gpu: bool) -> float:
    """What a step needs, or scoring where that is more."""
    config, network, batch = experiment.config, experiment.network, _batch_size(experiment)
    if cohort > 1:
        return cohort * bytes_per_client(network, batch)
    per_image, size = activation_bytes(network), network.architecture.input_size
    if config.dp_level == "image":  # it keeps the gradients of all layers' outputs, and copies of those by image
        return 2.5 * images_at_once(config, size, on_a_gpu) * per_image + 3 * gradient_bytes(on_a_gpu)
    # Scoring keeps only a few layers' maps at a time.
    return max(1.5 * batch, on_a_gpu * scoring_batch_size(size, on_a_gpu) / 4) * per_image


def _size(experiment: Experiment) -> int:
    return max(experiment.model_bytes, experiment.network.flat.nbytes)


def _batch_size(experiment: Experiment) -> int:
    return min(experiment.config.batch_size, max(map(len, experiment.inputs.training_rows)))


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


class Speed(StepTimes):
    @classmethod
    def trial(cls, experiment: Experiment) -> "Speed":
        """Where the workers will train. It opens no CUDA context in this process."""
        if not _trains_on_a_gpu(experiment.config):
            return cls.measured(experiment, min(given_cohort_size(experiment), _LARGEST_TRIED_COHORT))
        clients = largest_cohort(experiment, len(free_gpu_memory())) if suits_cohorts(experiment) else 1
        return cls(*astuple(tried_on_the_gpu(experiment.config, clients).times))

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
        per_client = _SECONDS_PER_VISIT + images * self.seconds_per_trained_image + copies / _COPY_BYTES_PER_SECOND
        test = min(len(inputs.dataset.test or ()), config.eval_samples or math.inf)
        validation = sum(map(len, inputs.validation))
        # Where clients train alone, each one's model is scored. Otherwise some training images are, for the gap.
        scored = config.num_clients * (test + validation) if config.traits.isolated else 1.2 * test + validation
        scored += test * active * config.eval_clients
        scored += config.num_clients * config.personalised_samples * experiment.scores_personalised
        evaluations = (late := min(config.eval_last, config.num_server_rounds)) + math.ceil(
            (config.num_server_rounds - late) / (config.eval_every or config.num_server_rounds)
        )
        cohort = given_cohort_size(experiment)
        per_round = _ROUND_LATENCY_SECONDS + min(active, cohort * math.ceil(active / cohort / workers)) * per_client
        scorers = 1 if placement.gpus else max(workers, machine.cores() // config.threads)  # the server uses all cores
        once = (sizes.sum() + test + validation) * self.seconds_per_feature / workers
        return (
            once + config.num_server_rounds * per_round + evaluations * scored * self.seconds_per_scored_image / scorers
        )
