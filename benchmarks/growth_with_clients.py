"""The case `growth`: a round with 120 and with 1,200 clients, who all take one step of `cnn`.

pFedLA is left out, since each of its clients weighs all the others.
"""

import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from fedflower.base import machine
from fedflower.config import Config
from fedflower.experiment.planning import Placement
from fedflower.launch.progress import Display
from fedflower.launch.session import Session
from fedflower.runs.reader import load_run

_FLEETS = 120, 1200
METHODS: dict[str, dict[str, Any]] = {
    **{name: {"strategy": name} for name in ("fedavg", "scaffold", "cyclic", "alone", "pooled")},
    **{name: {"strategy": name, "topology": "ring"} for name in ("gossip", "push-sum", "gradient-tracking")},
    "gossip on exp": {"strategy": "gossip", "topology": "exp"},
    "resident gossip on exp": {"strategy": "gossip", "topology": "exp", "resident": "on"},
    "ridge": {"strategy": "ridge", "num-server-rounds": 1},
}


def compare(base: Config, turns: int) -> None:
    shared = {"dataset": base.dataset, "device": "cpu", "model": "cnn", "partition": "iid", "samples-per-client": 10}
    shared |= {"local-epochs": 1, "num-server-rounds": 3, "eval-every": 0, "eval-samples": 10, "report": False}
    with (
        tempfile.TemporaryDirectory(prefix="benchmark-", dir=Path.cwd()) as scratch,
        Session(Placement(machine.cores(), 0, 0, machine.cores()), 1, None, Path(scratch, "flower.log")) as session,
    ):

        def rounds(settings: dict[str, Any]) -> list[float]:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                if errors := session.run({**settings, "output-dir": folder}, Display(["run"], quiet=True)).errors:
                    raise RuntimeError(errors[0])
                lines = load_run(folder).metrics
                return [line["seconds"] - line["timing"]["evaluation"] for line in lines[1:] or lines]

        for name, method in METHODS.items():
            seconds: dict[int, list[float]] = {clients: [] for clients in _FLEETS}
            for clients in _FLEETS * turns:
                seconds[clients] += rounds(shared | method | {"num-clients": clients, "clients-per-round": clients})
            few, many = map(median, seconds.values())
            print(f"  {name:<26}{few:6.2f} s and {many:6.2f} s a round: {many / few:.1f}x", flush=True)
