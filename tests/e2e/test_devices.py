"""Real SuperNodes with TLS and authentication, behind the generated proxy.

Every message costs a device a new process, so each test here covers several things in one short run.
"""

import subprocess

import pytest

from fedflower.runs.reader import load_run
from tests.support.images import write_images
from tests.support.live_fleet import LiveFleet, kill_tree
from tests.support.plugins import faulty
from tests.support.real_flower import (
    FEDFLOWER,
    SMALL,
    as_options,
    bits,
    fedflower,
    finished,
    results,
    rounds_recorded,
    simulate_all,
    wait_for,
)

pytestmark = pytest.mark.slow

FEDAVG = SMALL | {"fraction-train": 0.75, "num-server-rounds": 2}
RING = SMALL | {"strategy": "gossip", "topology": "ring", "num-server-rounds": 3} | faulty()


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    return simulate_all(tmp_path_factory.mktemp("simulated"), {"fedavg": FEDAVG, "ring": RING})


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with LiveFleet(tmp_path_factory.mktemp("fleet")) as live:
        yield live


@pytest.fixture
def start_run(fleet):
    processes = []

    def start(folder, settings):
        command = [*FEDFLOWER, "run", "--superlink", "fleet", "--out", folder, *as_options(settings)]
        processes.append(subprocess.Popen(command, env=fleet.env))
        return processes[-1]

    yield start
    for process in processes:
        kill_tree(process)


def test_fedavg_gives_the_simulations_weights(fleet, simulated, tmp_path):
    done = fedflower("run", "--superlink", "fleet", "--out", tmp_path, *as_options(FEDAVG), env=fleet.env)
    assert done.returncode == 0, done.stderr
    assert bits(tmp_path) == bits(finished(simulated["fedavg"]).path)
    assert results(tmp_path) == results(simulated["fedavg"].folder)
    assert all(
        line["bytes_relayed"] == pytest.approx(line["bytes_total"], rel=0.01) for line in load_run(tmp_path).metrics
    )


def test_gossip_with_state_survives_a_superlink_restart(fleet, simulated, start_run, tmp_path):
    (graph := tmp_path / "my ring.csv").write_text("1,2\n2,3\n3,4\n4,1\n")
    folder = tmp_path / "run"
    process = start_run(folder, RING | {"topology": graph})
    wait_for(lambda: any(folder.glob("checkpoint/round-1-*")) and not any(folder.glob("checkpoint/round-0-*")))
    graph.unlink()
    fleet.restart_superlink()
    kill_tree(process)

    done = fedflower("resume", folder, "--superlink", "fleet", env=fleet.env)
    assert done.returncode == 0, done.stderr
    assert bits(folder) == bits(finished(simulated["ring"]).path)
    assert not (folder / "checkpoint" / "state").exists()
    assert [file.parent.name for file in fleet.device_state_dir(2).rglob("round-3.*")] == ["client-2"]


def test_devices_that_die_hang_or_return_nan_never_spoil_a_run(fleet, start_run, tmp_path):
    folder, marker = tmp_path / "run", tmp_path / "now"
    faults = faulty(faults={"1/0": "nan", "2/1": "hang", "2/3": "pause"}, marker=marker)
    process = start_run(folder, RING | faults | {"num-server-rounds": 4, "client-timeout": 20, "round-timeout": 50})
    wait_for(marker.exists)
    fleet.kill_device(3, sign_out=True)
    wait_for(lambda: rounds_recorded(folder) >= 2)
    fleet.start_device(3)
    assert process.wait(300) == 0

    first, second, _, last = load_run(folder).metrics
    assert first["failures"] == {"0": "NaN or infinity in the model"}
    assert (second["failed_clients"], second["failures"]["1"]) == ([1, 3], "exceeded client-timeout = 20 s")
    assert (last["clients"], last["failures"]) == ([0, 1, 2, 3], {})
    assert last["test_loss"] < first["test_loss"]


def test_devices_with_their_own_data_share_one_class_map_and_evaluate(tmp_path):
    own = [{"cat": 5, "dog": 5}, {"dog": 5, "emu": 10}]
    configs = {index: {"dataset": write_images(tmp_path / str(index), counts, 8)} for index, counts in enumerate(own)}
    settings = {"dataset": "devices", "num-clients": 2, "image-size": 8, "fraction-train": 1.0, "num-server-rounds": 1}
    with LiveFleet(tmp_path / "fleet", 2, configs) as fleet:
        options = ["run", "--superlink", "fleet", *as_options(settings | {"local-epochs": 1})]
        refused = fedflower(*options, "--set", "classes=cat,dog", env=fleet.env)
        done = fedflower(*options, "--out", tmp_path / "run", env=fleet.env)
    assert refused.returncode != 0
    assert "partition-id 1" in refused.stderr
    assert "unknown class 'emu'" in refused.stderr
    assert done.returncode == 0, done.stderr
    run = load_run(tmp_path / "run")
    assert (run.info["classes"], run.partition, run.metrics[0]["images_trained"]) == (["cat", "dog", "emu"], None, 20)
    assert round(run.accuracy()["final"] * 5, 6).is_integer()  # the devices hold out 2 and 3 images
    assert (run.path / "report.html").exists()
