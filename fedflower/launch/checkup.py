"""What `fedflower doctor` finds out about this machine."""

import platform
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

import fedflower
from fedflower.base import machine
from fedflower.base.errors import InputError, RunError
from fedflower.base.text import counted
from fedflower.client.resident_mixing import mix
from fedflower.config import Config, Scalar
from fedflower.experiment import cohort_trial
from fedflower.experiment.cohorts import why_one_at_a_time
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.preparation import Experiment
from fedflower.experiment.step_times import worker_for
from fedflower.experiment.worker import Task, Worker
from fedflower.launch.runner import run_one
from fedflower.models.names import BUILT_IN, timm_name
from fedflower.runs.reader import load_run
from fedflower.training.device import free_memory, gpu_names, set_up_process, training_device, why_no_gpu

_RECIPE = {
    "strategy": "gossip", "samples-per-client": 100, "dirichlet-disjoint": False, "batch-size": 40, "pretrained": False,
    "report": False,
}  # fmt: skip
_ONE_PRIVATE_STEP: dict[str, Scalar] = {
    "dp_level": "image", "local_steps": 1, "learning_rate": 1.0, "clip_norm": 0.0, "augment": "none", "num_clients": 4,
    "dirichlet_disjoint": True, "samples_per_client": 0,
}  # fmt: skip
_FLOAT32_ERROR = 1e-6
_CLIENTS = {"cuda": 100, "cpu": 4}
# At 224 pixels, a core trains only a few images a second.
_TIMM_ON_A_CPU = {"samples-per-client": 16, "batch-size": 8, "local-epochs": 1, "eval-samples": 50}


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    passed: bool | None = None
    """None for a plain fact."""


def findings(models: Sequence[str]) -> Iterator[Finding]:
    """The last of `models` also goes through Flower."""
    yield from _facts()
    device = training_device(Config()).type
    yield _precision(device)
    for model in models:
        size = {"input-size": 32} if model in BUILT_IN else {}
        work = _TIMM_ON_A_CPU if device == "cpu" and timm_name(model) else {}
        config = Config.parse(_RECIPE | size | work | {"model": model, "num-clients": _CLIENTS[device]})
        try:
            yield from _trials(config, device)
        except InputError:
            raise
        except RuntimeError as error:
            yield Finding(model, f"a trial raised {' '.join(str(error).split()):.300}", False)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # for the run's worker
    yield _through_flower(config)


def _facts() -> Iterator[Finding]:
    versions = (f"{name} {metadata.version(name)}" for name in ("flwr", "ray", "torch", "torchvision", "timm", "numpy"))
    own = f"fedflower {fedflower.__version__}", f"Python {platform.python_version()}"
    yield Finding("Versions", ", ".join([*own, *versions]))
    processor = f"{machine.processor_name()} ({torch.backends.cpu.get_cpu_capability()})"
    memory = machine.in_bytes(machine.available_memory())
    yield Finding("CPU", f"{processor}, {counted(machine.cores(), 'core')}, {memory} of memory available")
    if names := gpu_names():
        yield Finding("GPU", f"{', '.join(names)}, with CUDA {torch.version.cuda}")
    elif cause := why_no_gpu():
        yield Finding("GPU", cause, False)
    else:
        yield Finding("GPU", "none, so all that follows is on the CPU")


def _precision(device: str) -> Finding:
    """Thirds of ones must add up to one, both in the mixing of models and in the products of training."""
    set_up_process(Config())
    thirds, ones = torch.zeros(256, 256), torch.ones(256, 256, device=device)
    thirds[:, :3] = 1 / 3
    mix({range(3): ones[:3]}, [(np.arange(3), np.full(3, 1 / 3))], mixed := torch.empty_like(ones[:1]))
    mixing, product = (float((sums - 1).abs().max()) for sums in (mixed, thirds.to(ones) @ ones))
    text = f"the weights of a mean miss 1 by {mixing:.1g} in mixing, and by {product:.1g} in a float32 product"
    return Finding("Precision", text, max(mixing, product) <= _FLOAT32_ERROR)


def _trials(config: Config, device: str) -> Iterator[Finding]:
    worker, name, tolerance = _worker(config, device), config.model, cohort_trial.TOLERANCE[config.precision]
    if device != "cpu":
        distance = cohort_trial.distance_between(worker, _worker(config, "cpu"))
        yield Finding(name, f"the GPU differs from the CPU by {distance:.1g} of an update", distance <= tolerance)
        if name in BUILT_IN:
            yield _private_step(config, device)
    alone = config.batch_size / cohort_trial.seconds_per_step(worker, 1)
    yield Finding(name, f"one client at a time, a worker trains {alone:,.0f} images a second")
    size = cohort_trial.fitting_cohort(worker, config.num_clients, free_memory(worker.network.device))
    if (obstacle := why_one_at_a_time(config, worker.network, config.traits)) or size == 1:
        yield Finding(name, f"there are no cohorts, since {obstacle or 'the memory holds none'}")
        return
    distance = cohort_trial.disagreement(worker, size)
    text = f"a cohort of {size} differs from single clients by {distance:.1g} of an update"
    yield Finding(name, text, distance <= tolerance)
    together = config.batch_size / cohort_trial.seconds_per_step(worker, size)
    yield Finding(name, f"in cohorts of {size}, it trains {together:,.0f} images a second ({together / alone:.2f}x)")


def _private_step(config: Config, device: str) -> Finding:
    """One step on all of a client's images. With faint noise it must be the CPU's, and real noise must not repeat."""
    config = config.replace(**_ONE_PRIVATE_STEP)
    workers = _worker(config, device), _worker(config, "cpu")
    start = {name: array.copy() for name, array in workers[1].network.arrays().items()}

    def after(worker: Worker, noise: float) -> np.ndarray:
        task = Task(0, 1, np.arange(config.batch_size), start, {}, noise_multiplier=noise)
        return worker.train(task).model["weights"].copy()

    distance = cohort_trial.relative_distance(after(workers[0], 1e-9), after(workers[1], 1e-9), start["weights"])
    apart = after(workers[0], 1.0) - after(workers[0], 1.0)
    noised = sum(
        each.shape.numel() for each in workers[0].network.parameters if not workers[0].network.is_dormant(each)
    )
    spread = float(np.linalg.norm(apart.astype(float)) / np.sqrt(2 * noised)) * config.batch_size / config.dp_clip
    text = f"a private step differs from the CPU's by {distance:.1g} of an update, and has {spread:.0%} of its noise"
    return Finding(config.model, text, distance <= cohort_trial.TOLERANCE[config.precision] and abs(spread - 1) < 0.03)


def _worker(config: Config, device: str) -> Worker:
    inputs = Inputs.load(config)
    return worker_for(Experiment.prepare(inputs, inputs.classes, device), config)


def _through_flower(config: Config) -> Finding:
    """The second round counts, since the first sets the kernels up."""
    began = time.perf_counter()
    # Here, since a temporary folder may be in memory, and gossip stores every client's model.
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=Path.cwd()) as scratch:
        config = config.replace(num_server_rounds=2, eval_every=0, output_dir=str(Path(scratch, "run")))
        try:
            run_one(config, quiet=True)
        except (InputError, RunError) as error:
            return Finding("Flower", str(error), False)
        except KeyboardInterrupt:
            raise KeyboardInterrupt from None  # without the advice to resume, since the folder goes
        run = load_run(config.output_dir)
        last, size = run.metrics[-1], run.info["cohort_size"]
    hosting = counted(run.info["hardware"]["workers"], "worker") + (f" in cohorts of {size}" if size > 1 else "")
    return Finding(
        "Flower",
        f"{len(last['clients'])} of {config.num_clients} gossiping {config.model} clients trained "
        f"{last['images_trained']:,} images in a round of {last['seconds'] - last['timing']['evaluation']:.2f} s, on "
        f"{hosting}. The whole run took {machine.in_time(time.perf_counter() - began)}",
        not last["failed_clients"],
    )
