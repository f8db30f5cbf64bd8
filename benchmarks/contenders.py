"""One job, carried out by fedflower, by stock Flower and by a plain loop."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from benchmarks.memory import MemoryWatch
from fedflower.base import machine
from fedflower.config import Config
from fedflower.experiment.inputs import Inputs
from fedflower.launch.superlink import private_superlink
from fedflower.runs.reader import read_metrics

STOCK_APP = Path(__file__).parent / "stock-app"


@dataclass(frozen=True)
class Measurement:
    """`seconds` leaves out the first round, which warms up, and evaluation, which the baselines do not do."""

    seconds: list[float]
    peak_bytes: int
    rounds: list[dict[str, Any]] = field(default_factory=list)
    peak_by_round: list[int] = field(default_factory=list)
    first_round_at: float = 0.0


def fedflower(config: Config) -> Measurement:
    # Beside the checkout, since a temporary folder may be in memory.
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=".") as scratch, MemoryWatch() as memory:
        file, metrics = Path(scratch, "config.toml"), Path(scratch, "run", "metrics.jsonl")
        file.write_text(tomli_w.dumps(config.replace(report=False).to_dict()))
        command = [sys.executable, "-m", "fedflower", "run", str(file), "--out", str(metrics.parent)]
        ends = [time.time()]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None:
                time.sleep(0.1)
                lines = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
                ends += [time.time()] * (lines + 1 - len(ends))
            if process.returncode:
                raise RuntimeError(process.communicate()[1])
        rounds = read_metrics(metrics)
    return Measurement(
        [line["seconds"] - line["timing"]["evaluation"] for line in rounds[1:]],
        memory.peak(),
        rounds[1:],
        [memory.peak(start, end) for start, end in pairwise(ends)],
        ends[1] - ends[0],
    )


def stock_flower(config: Config, threads: int) -> Measurement:
    with tempfile.TemporaryDirectory() as folder, MemoryWatch() as memory, private_superlink() as connection:
        _write_job(Path(folder), config, threads)
        connection.wait_until_ready()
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
        log = subprocess.run(command, env=connection.environment, capture_output=True, text=True, check=True)
        if not Path(folder, "times.json").exists():
            raise RuntimeError(log.stdout[-3000:])
        return Measurement(_round_seconds(Path(folder)), memory.peak())


def plain_loop(config: Config) -> Measurement:
    with tempfile.TemporaryDirectory() as folder, MemoryWatch() as memory:
        _write_job(Path(folder), config, 1)
        subprocess.run([sys.executable, str(STOCK_APP / "plain_loop.py"), folder], check=True)
        return Measurement(_round_seconds(Path(folder)), memory.peak())


def _write_job(folder: Path, config: Config, threads: int) -> None:
    """The baselines get the same clients and the same graph."""
    inputs = Inputs.load(config)
    assert inputs.dataset is not None
    rows, train = np.stack(inputs.rows), inputs.dataset.train
    np.savez(folder / "clients.npz", images=train.images[rows], labels=train.labels[rows])
    graph = inputs.topology and [[part.tolist() for part in inputs.topology.row(c, 1)] for c in range(len(rows))]
    job = {**config.to_dict(), "threads": threads, "cores": machine.cores(), "rows": graph}
    (folder / "job.json").write_text(json.dumps(job))


def _round_seconds(folder: Path) -> list[float]:
    return np.diff(json.loads((folder / "times.json").read_text()))[1:].tolist()
