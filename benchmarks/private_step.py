"""python -m benchmarks.private_step

The processor time of a training step with and without `dp-level = image`, on one core, in batches of 32.
"""

import copy
import time

import numpy as np
import torch

from fedflower.experiment.worker import Task, Worker
from tests.support.experiments import prepare

BATCH, REPEATS = 32, 3
CASES = {
    "cnn": ({"model": "cnn", "input-size": 32}, 20),
    "resnet18-gn": ({"model": "resnet18-gn", "input-size": 32}, 10),
    "resnet18, head only": ({"model": "resnet18", "pretrained": False, "train-only": "head", "input-size": 64}, 5),
}


def seconds_per_step(settings: dict, steps: int) -> float:
    experiment = prepare(**settings, batch_size=BATCH, local_steps=steps)
    worker = Worker(experiment.config, experiment.network, experiment.inputs.dataset, (0.5,) * 3, (0.5,) * 3)
    start, times = copy.deepcopy(experiment.network.arrays()), []
    for _ in range(1 + REPEATS):
        began = time.process_time()
        worker.train(Task(0, 1, np.arange(20 * BATCH), start, {}, noise_multiplier=1.0))
        times.append(time.process_time() - began)
    return float(np.mean(times[1:])) / steps


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, (settings, steps) in CASES.items():
        plain, private = (seconds_per_step(settings | {"dp-level": level}, steps) for level in ("none", "image"))
        print(f"{name}: {1000 * plain:.1f} ms plain, {1000 * private:.1f} ms private ({private / plain:.1f}x)")
