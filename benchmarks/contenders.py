"""One job, carried out by fedflower, by stock Flower, by pfl-research and by a plain loop."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import tomli_w

from benchmarks.memory import MemoryWatch
from fedflower.base import machine
from fedflower.config import Config
from fedflower.experiment.inputs import Inputs
from fedflower.runs.folder import LOCK_FILE
from fedflower.runs.reader import load_run
from tests.support.superlink import local_superlink

STOCK_APP = Path(__file__).parent / "stock-app"
CHECKOUT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Measurement:
    """`seconds` leaves out the first round, which warms up, and evaluation, which the baselines do not do."""

    seconds: list[float]
    peak_bytes: int
    rounds: list[dict[str, Any]] = field(default_factory=list)
    first_round_at: float = 0.0
    server_seconds: list[float] = field(default_factory=list)
    """User and system time of the server's process, from each round's end to the next."""
    info: dict[str, Any] = field(default_factory=dict)
    """The run's run.json."""

    @property
    def outside_training(self) -> float:
        """The median round, less the evaluation and an average worker's training."""
        training = (line["timing"]["training"] / self.info["hardware"]["workers"] for line in self.rounds)
        return median(whole - part for whole, part in zip(self.seconds, training, strict=True))


def fedflower(config: Config) -> Measurement:
    # Beside the checkout, since a temporary folder may be in memory.
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=Path.cwd()) as scratch, MemoryWatch() as memory:
        file, metrics = Path(scratch, "config.toml"), Path(scratch, "run", "metrics.jsonl")
        file.write_text(tomli_w.dumps(config.replace(report=False).changes()))
        command = [sys.executable, "-m", "fedflower", "run", str(file), "--out", str(metrics.parent)]
        environment = {**os.environ, "PYTHONPATH": str(CHECKOUT)}
        ends, used, server = [time.time()], [], None
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=environment, cwd=CHECKOUT
        ) as process:
            while process.poll() is None:
                time.sleep(0.05)
                if (lines := metrics.read_bytes().count(b"\n") if metrics.exists() else 0) >= len(ends):
                    ends += [time.time()] * (lines + 1 - len(ends))
                    with suppress(psutil.Error, StopIteration):  # a short run may be over already
                        server = server or _holder_of(metrics.with_name(LOCK_FILE))
                        used.append(sum(server.cpu_times()[:2]))
            if process.returncode:
                raise RuntimeError(process.communicate()[1])
        run = load_run(metrics.parent)
        rounds = run.metrics
    return Measurement(
        [line["seconds"] - line["timing"]["evaluation"] for line in rounds[1:]],
        memory.peak(),
        rounds[1:],
        ends[1] - ends[0],
        np.diff(used).tolist() if len(used) == len(rounds) else [],
        run.info,
    )


def _holder_of(lock: Path) -> psutil.Process:
    processes = psutil.Process().children(recursive=True)
    return next(each for each in processes if str(lock.resolve()) in (file.path for file in each.open_files()))


def stock_flower(config: Config, threads: int) -> Measurement:
    with tempfile.TemporaryDirectory() as folder, MemoryWatch() as memory, local_superlink() as environment:
        _write_job(Path(folder), config, threads)
        federation = f"num-supernodes={config.num_clients} client-resources-num-cpus={threads}"
        command = [
            "flwr",
            "run",
            str(STOCK_APP),
            "--stream",
            "-c",
            f"job='{folder}'",
            "--federation-config",
            federation,
        ]
        log = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        if not Path(folder, "times.json").exists():
            raise RuntimeError(log.stdout[-3000:])
        return Measurement(_round_seconds(Path(folder)), memory.peak())


def plain_loop(config: Config) -> Measurement:
    with tempfile.TemporaryDirectory() as folder, MemoryWatch() as memory:
        _write_job(Path(folder), config, 1)
        subprocess.run([sys.executable, str(STOCK_APP / "plain_loop.py"), folder], check=True)
        return Measurement(_round_seconds(Path(folder)), memory.peak())


def pfl_research(config: Config, python: str) -> Measurement:
    """`python` must be able to import pfl, whose requirements differ from ours."""
    with tempfile.TemporaryDirectory() as folder, MemoryWatch() as memory:
        _write_job(Path(folder), config, 1)
        torchrun = [python, "-m", "torch.distributed.run", f"--nproc-per-node={machine.cores()}"]
        command = [*torchrun, "--master-addr=127.0.0.1", str(STOCK_APP / "pfl_research.py"), folder]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        if (done := subprocess.run(command, env=environment, capture_output=True, text=True)).returncode:
            raise RuntimeError(done.stderr[-3000:])
        return Measurement(_round_seconds(Path(folder)), memory.peak())


def _write_job(folder: Path, config: Config, threads: int) -> None:
    """The baselines get the same clients and the same graph."""
    inputs = Inputs.load(config)
    assert inputs.dataset is not None
    rows, train = np.stack(inputs.rows), inputs.dataset.train
    np.savez(folder / "clients.npz", images=train.images[rows], labels=train.labels[rows])
    graph = inputs.topology and [[part.tolist() for part in inputs.topology.row(c, 1)] for c in range(len(rows))]
    job = {**inputs.config.to_dict(), "threads": threads, "cores": machine.cores(), "rows": graph}
    (folder / "job.json").write_text(json.dumps(job))


def _round_seconds(folder: Path) -> list[float]:
    return np.diff(json.loads((folder / "times.json").read_text()))[1:].tolist()
