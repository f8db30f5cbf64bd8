"""Try a run on the GPU from a process that then ends. A command that did so itself would hold a CUDA context, and with
it some of the workers' memory, for the whole run.

Usage: python -m fedflower.experiment.gpu_trial CLIENTS < SETTINGS_AS_JSON
"""

import json
import os
import subprocess
import sys
from dataclasses import astuple, dataclass

from fedflower.base.errors import InputError
from fedflower.config import Config, keys_where
from fedflower.experiment.cohort_trial import choose_cohort
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.preparation import Experiment
from fedflower.experiment.step_times import StepTimes, given_cohort_size, suits_cohorts, worker_for
from fedflower.training.device import free_memory, training_device

_SAME_STEPS = keys_where(lambda key: not key.changes_step_cost)
_tried: dict[str, "GpuTrial"] = {}


@dataclass(frozen=True)
class GpuTrial:
    cohort_size: int
    times: StepTimes


def tried_on_the_gpu(config: Config, clients: int) -> GpuTrial:
    """For a worker that could train `clients` at once. Runs whose steps cost the same share one trial."""
    settings = config.to_dict()
    if (key := repr([clients, *(value for name, value in settings.items() if name not in _SAME_STEPS)])) not in _tried:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __spec__.name, str(clients)],
            input=json.dumps(settings),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUTF8": "1"},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2] or f"its process ended with status {done.returncode}"
            raise InputError(f"The run failed in a trial on the GPU: {cause}")
        size, times = json.loads(done.stdout.splitlines()[-1])
        _tried[key] = GpuTrial(size, StepTimes(*times))
    return _tried[key]


def try_here(config: Config, clients: int) -> GpuTrial:
    inputs = Inputs.load(config)
    experiment = Experiment.prepare(inputs, inputs.classes, training_device(config).type)
    size = given_cohort_size(experiment)
    if not config.cohort_size and suits_cohorts(experiment):
        size = choose_cohort(worker_for(experiment, config), clients, free_memory(experiment.network.device)).size
    return GpuTrial(size, StepTimes.measured(experiment, size))


if __name__ == "__main__":
    try:
        print("\n" + json.dumps(astuple(try_here(Config.parse(json.load(sys.stdin)), int(sys.argv[1])))))
    except (InputError, RuntimeError) as error:
        sys.exit(" ".join(str(error).split()))
