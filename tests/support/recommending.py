"""Sites of digits, and `recommend` and `audit` on them in this process."""

import io
from contextlib import contextmanager, redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from fedflower import server_app
from fedflower.config import Config
from fedflower.protocol.events import emitting_json, read_event
from fedflower.studies.recommend import auditing, devices
from fedflower.studies.recommend.question import Question
from fedflower.studies.recommend.recommending import recommend
from fedflower.studies.recommend.simulated import Simulation
from tests.support import in_process

FROZEN = {"model": "tests.support.plugins:wide_features", "strategy": "ridge", "image-size": 8}


def write_sites(folder, sites, noise=False):
    """`sites` maps a path such as `north` or `test/north` to the number of images of each digit."""
    digits, rng = load_digits(), np.random.default_rng(0)
    unused = {label: list(rng.permutation(np.flatnonzero(digits.target == label))) for label in range(10)}
    for site, counts in sites.items():
        for label, count in counts.items():
            (place := folder / site / f"digit-{label}").mkdir(parents=True)
            for row in (unused[label].pop() for _ in range(count)):
                pixels = rng.integers(256, size=(8, 8)) if noise else digits.images[row] * 15
                Image.fromarray(pixels.astype(np.uint8)).save(place / f"scan-{row}.png")
    return str(folder)


def device_configs(folder, names):
    return [{"dataset": f"{folder}/{n}", "state-dir": f"{folder}-state/{n}", "device-name": n} for n in names]


def answer(folder, given, grid=None, **limits):
    """With `grid`, which goes to InProcessGrid, it asks devices."""
    question = Question.of(given, **{"superlink": "fleet" if grid else None} | limits)
    with _hosts(question, grid, times=True) as host_in, host_in(folder) as host:
        return recommend(question, host)


def audit(folder, given, grid=None):
    question = Question.of(given, superlink="fleet" if grid else None)
    with _hosts(question, grid, times=False) as host_in:
        return auditing.audit(question, folder, host_in)


@contextmanager
def _hosts(question, grid, times):
    def run(settings, display):
        settings = settings.to_dict() if isinstance(settings, Config) else settings
        with (
            patch.object(in_process, "run_on_grid", server_app._attempt),
            redirect_stdout(io.StringIO()) as output,
            emitting_json(True),
        ):
            ended = in_process.serve(settings, in_process.InProcessGrid(**grid or {}))
        for event in filter(None, [*map(read_event, output.getvalue().splitlines()), ended]):
            display.show(event)
        return display.outcomes[0]

    with patch.object(devices, "run_remotely", lambda settings, nodes, name, display: run(settings, display)):
        if grid:
            yield lambda folder: devices.Devices(folder, question, times, quiet=True)
        else:
            yield lambda folder: Simulation(folder, quiet=True, session=SimpleNamespace(run=run))
