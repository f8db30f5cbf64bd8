"""Flower's pool of Ray workers, with Ray's logical GPUs."""

import numpy as np
import psutil
import pytest

from fedflower.launch.progress import Display
from fedflower.launch.simulation import simulation_runtime
from tests.support.real_flower import SMALL, bits, finished, results

pytestmark = pytest.mark.slow

EVERYONE = SMALL | {"fraction-train": 1.0, "num-server-rounds": 2, "validation-share": 0.2, "quorum": 1.0}


def test_ten_workers_on_two_gpus_all_train_at_once_and_score_for_the_server(flower, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    settings = EVERYONE | {"num-clients": 10, "cohort-size": 1}
    meeting = {"local-rule": "tests.support.worker_rules:MeetsTheOthers", "rule-options": str(notes)}
    federation = "num-supernodes=10 client-resources-num-cpus=1 init-args-num-cpus=10 init-args-num-gpus=2"
    federation += f" client-resources-num-gpus={float(np.float32(0.2))}"  # as `flwr run` hands it on
    with simulation_runtime() as runtime, Display(["run"], quiet=True) as display:
        runtime.submit(settings | meeting | {"output-dir": str(tmp_path / "ten")}, federation, display, None)
    ten, two = finished(display.outcomes[0]), finished(flower.run_all(tmp_path, {"two": settings})["two"])
    assert ten.info["hardware"]["workers"] == len(list(notes.iterdir())) == 10
    assert (bits(ten.path), results(ten.path)) == (bits(two.path), results(two.path))


def test_a_worker_that_has_lost_its_gpu_is_replaced(flower, tmp_path):
    losing = {"local-rule": "tests.support.worker_rules:LosesItsGpuOnce", "rule-options": str(tmp_path)}
    queue = {"lost": EVERYONE | losing, "resumed": {"resume": str(tmp_path / "lost"), "resume-rounds": 4}}
    outcomes = flower.run_all(tmp_path, queue | {"plain": EVERYONE | {"num-server-rounds": 4}})
    assert "illegal memory access" in outcomes["lost"].error
    assert bits(finished(outcomes["resumed"]).path) == bits(finished(outcomes["plain"]).path)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
