"""Helpers for tests that go through real Flower and Ray."""

import hashlib
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
from safetensors.numpy import load_file

from fedflower.experiment.planning import Placement
from fedflower.launch.progress import Display
from fedflower.launch.runner import simulate
from fedflower.launch.simulation import simulation_runtime
from fedflower.runs.reader import load_run

FEDFLOWER = [sys.executable, "-m", "fedflower"]
SMALL = {"num-clients": 4, "samples-per-client": 30, "local-epochs": 1, "num-server-rounds": 4, "report": False}


def simulate_all(folder, queue, nodes=None, workers=2, gpus=0):
    """Many runs in one Flower start. `queue` maps a name to its settings; the name is also the run's folder."""
    folder.mkdir(exist_ok=True)
    settings = [{"output-dir": str(folder / name), **values} for name, values in queue.items()]
    with simulation_runtime() as runtime, Display(list(queue), quiet=True) as display:
        simulate(runtime, settings, Placement(workers, gpus, 0, workers), 1, nodes, display, folder / "flower.log")
    return dict(zip(queue, display.outcomes, strict=True))


def finished(outcome):
    assert not outcome.errors, outcome.error
    return load_run(outcome.folder)


def as_options(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def fedflower(*arguments, **options):
    command = [*FEDFLOWER, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, check=False, **options)


def bits(folder):
    weights = load_file(folder / "model.safetensors")
    return hashlib.sha256(b"".join(weights[key].tobytes() for key in sorted(weights))).hexdigest()


def results(folder):
    """The metrics that neither timing nor hosting may change."""
    varying = ("seconds", "timing", "bytes_relayed", "client_seconds", "client_names", "failures_by_name")
    return [{key: value for key, value in line.items() if key not in varying} for line in load_run(folder).metrics]


def snapshot(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name not in (".lock", "flower.log"))
    return {file: file.read_bytes() for file in files}


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def rounds_recorded(folder):
    file = folder / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0


def family(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def alive(processes):
    living = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            # A process shows as a zombie once its first thread has ended, while the others still hold its files.
            if process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
                living.append(process)
    return living


def environment(**changes):
    return {**os.environ, **{name: str(value) for name, value in changes.items()}}
