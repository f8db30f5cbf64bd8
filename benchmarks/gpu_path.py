"""The case `gpu`: check the whole GPU path against the CPU, and time it. Without a GPU, it is a small rehearsal."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from safetensors.numpy import load_file

from benchmarks import contenders
from fedflower.config import Config
from fedflower.experiment.planning import Placement
from fedflower.launch.progress import Display
from fedflower.launch.session import Session
from fedflower.runs.reader import load_run
from fedflower.training.device import gpu_names

_TOLERANCE = 1e-10
_SMALL = {"num-clients": 8, "samples-per-client": 12, "batch-size": 6, "local-epochs": 1, "num-server-rounds": 3}
_SMALL |= {"eval-every": 0, "eval-samples": 50, "report": False, "precision": "float64", "cohort-size": 3}
_GOSSIP = {"strategy": "gossip", "topology": "exp", "dropout-rate": 0.2, "quorum": 0, "resident": "on"}
_RESNET = {"model": "resnet18-gn", "input-size": 32, "num-clients": 4, "num-server-rounds": 2}
_PLAINEST = {"device": "cpu", "resident": "off", "cohort-size": 1}

COMPARED: dict[str, dict[str, Any]] = {
    "resident gossip": _GOSSIP,
    "resident ResNets": _GOSSIP | _RESNET,
    "SAM with momentum": _GOSSIP | {"local-rule": "sam", "momentum": 0.5, "keep-optimizer": True},
    "stored gossip": _GOSSIP | {"resident": "off"},
    "FedProx": {"local-rule": "fedprox"},
    "MOON": {"local-rule": "moon"},
    "Ditto": {"local-rule": "ditto"},
    "SCAFFOLD": {"strategy": "scaffold"},
    "LoRA": _GOSSIP | {"train-only": "lora"},
}
# These draw noise, or round too coarsely to be compared.
ONLY_RUN: dict[str, dict[str, Any]] = {
    "a ridge head": {"strategy": "ridge", "num-server-rounds": 1},
    "bf16": _GOSSIP | {"precision": "bf16"},
    "DP-SGD": _RESNET | {"precision": "float32", "dp-level": "image", "dp-epsilon": 8, "num-clients": 2},
}


def check_and_time(base: Config) -> bool:
    began, gpus = time.monotonic(), len(gpu_names())
    if not gpus:
        print("  There is no GPU, so this is a rehearsal on the CPU, and its times say nothing of a GPU.", flush=True)
    passed = subprocess.call([sys.executable, "-m", "fedflower", "doctor"]) == 0
    passed &= _agrees_with_the_cpu(gpus)
    _time_gossip(base, gpus)
    print(f"  {'All checks passed' if passed else 'A CHECK FAILED'}, in {(time.monotonic() - began) / 60:.1f} min.")
    return passed


def _agrees_with_the_cpu(gpus: int) -> bool:
    """Two workers at least, so that models cross between them."""
    workers, passed = max(2, gpus), []
    with (
        tempfile.TemporaryDirectory(prefix="benchmark-", dir=Path.cwd()) as scratch,
        Session(Placement(workers, gpus, 0, workers), 1, None, Path(scratch, "flower.log")) as session,
    ):

        def run(settings: dict[str, Any]) -> Path:
            folder = settings.get("resume") or tempfile.mkdtemp(dir=scratch)
            outcome = session.run({**settings, "output-dir": folder}, Display(["run"], quiet=True))
            if outcome.errors:
                raise RuntimeError(outcome.error)
            if causes := _unplanned_failures(Path(folder)):
                raise RuntimeError(causes[0])
            return Path(folder)

        def verdict(name: str, settings: dict[str, Any]) -> tuple[bool, str]:
            if name == "a resume":
                first = run(settings | {"num-server-rounds": 2})
                folder = run({"resume": str(first), "resume-rounds": settings["num-server-rounds"]})
            else:
                folder = run(settings)
            if settings.get("resident") == "on" and not load_run(folder).info["resident"]:
                return False, "its models did not stay in the workers"
            if name in ONLY_RUN:
                return True, "it runs"
            distance = _distance(folder, run(settings | _PLAINEST))
            return distance <= _TOLERANCE, f"it differs from single, stored clients on the CPU by {distance:.1g}"

        for name, changes in (COMPARED | {"a resume": _GOSSIP} | ONLY_RUN).items():
            try:
                is_good, text = verdict(name, _SMALL | changes)
            except RuntimeError as error:
                is_good, text = False, str(error)
            print(f"  {'ok' if is_good else 'FAILED':<8}{name}: {text}", flush=True)
            passed.append(is_good)
    return all(passed)


def _unplanned_failures(folder: Path) -> list[str]:
    return [why for line in load_run(folder).metrics for why in line["failures"].values() if "simulated" not in why]


def _distance(first: Path, second: Path) -> float:
    found, expected = (load_file(folder / "model.safetensors") for folder in (first, second))
    return max(float(abs(found[name] - array).max()) for name, array in expected.items())


def _time_gossip(base: Config, gpus: int) -> None:
    """100 ResNets on exp, with batches of 40 for 5 epochs. A GPU chooses its own cohort and residence."""
    config = base.replace(strategy="gossip", device="auto", num_server_rounds=4)
    if not gpus:
        config = config.replace(num_clients=4, samples_per_client=40, local_epochs=1, cohort_size=2, resident="on")
    arms = {
        "as a run chooses": config,
        "with stored models": config.replace(resident="off", num_server_rounds=3),
        "one at a time, stored": config.replace(resident="off", cohort_size=1, num_server_rounds=3),
    }
    seconds = []
    for name, each in arms.items():
        found = contenders.fedflower(each)
        seconds.append(median(found.seconds))
        hosting = f"{found.info['hardware']['workers']} workers, cohorts of {found.info['cohort_size']}"
        hosting += ", resident" * found.info["resident"]
        print(f"  {name:<26}{seconds[-1]:8.2f} s a round, {found.outside_training:.2f} s outside training ({hosting})")
    print(f"  {seconds[-1] / seconds[0]:.1f}x as fast as one at a time", flush=True)
