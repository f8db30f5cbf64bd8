"""Real SuperNodes with TLS and authentication, behind the generated proxy.

Every run costs each device an import of PyTorch, so each test here covers several things in one short run.
"""

import shutil
import subprocess
import time

import numpy as np
import pytest

from fedflower.runs.reader import load_run
from tests.support import ROOT, in_process
from tests.support.live_fleet import LiveFleet, kill_tree
from tests.support.plugins import faulty
from tests.support.real_flower import (
    FEDFLOWER,
    SMALL,
    alive,
    as_options,
    bits,
    fedflower,
    finished,
    results,
    rounds_recorded,
    wait_for,
)

pytestmark = pytest.mark.slow

FEDAVG = SMALL | {"fraction-train": 0.75, "num-server-rounds": 2}
RING = SMALL | {"strategy": "gossip", "topology": "ring", "num-server-rounds": 3} | faulty()
PLUGINS = RING | {"strategy": "outer_momentum:OuterMomentum", "compression": "random_k:RandomK"}
ONE_FULL_ROUND = {"fraction-train": 1.0, "num-server-rounds": 1}
NAMES = ["north", "south", "east", "west"]


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    return in_process.run_all(tmp_path_factory.mktemp("simulated"), {"fedavg": FEDAVG, "plugins": PLUGINS})


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Neither the server nor the devices can import from examples/. East is a plain flower-supernode."""
    options = {
        "relayed": [0, 1],
        "plain": [2],
        "approved": [PLUGINS[key] for key in ("strategy", "compression", "local-rule")],
    }
    with LiveFleet(tmp_path_factory.mktemp("fleet"), env={"PYTHONPATH": str(ROOT)}, names=NAMES, **options) as live:
        yield live


@pytest.fixture
def start_run(fleet):
    processes = []

    def start(folder, settings, **options):
        command = [*FEDFLOWER, "run", "--superlink", "fleet", "--out", folder, *as_options(settings)]
        processes.append(subprocess.Popen(command, env=fleet.env, **options))
        return processes[-1]

    yield start
    for process in processes:
        kill_tree(process)


def run_on(fleet, folder, settings):
    done = fedflower("run", "--superlink", "fleet", "--out", folder, *as_options(settings), env=fleet.env)
    assert done.returncode == 0, done.stderr
    return load_run(folder)


def status_of(fleet):
    """Each device's row of `fleet status`, as words."""
    done = fedflower("fleet", "status", fleet.files)
    assert done.returncode == 0, done.stderr
    return {words[0]: words[1:] for words in map(str.split, done.stdout.splitlines()) if words}


def test_fedavg_gives_the_simulations_weights_with_one_trainer_per_device(fleet, simulated, start_run, tmp_path):
    process, trainers = start_run(tmp_path, FEDAVG), set()
    while process.poll() is None:
        trainers.update(fleet.trainers(2) + fleet.trainers(3))
        time.sleep(0.5)
    assert (process.returncode, len(trainers)) == (0, 2)
    wait_for(lambda: not alive(trainers), 20)
    assert bits(tmp_path) == bits(finished(simulated["fedavg"]).path)
    assert results(tmp_path) == results(simulated["fedavg"].folder)
    assert all(
        line["bytes_relayed"] == pytest.approx(line["bytes_total"], rel=0.01) for line in load_run(tmp_path).metrics
    )


@pytest.mark.parametrize(
    ("method", "upload_tolerance"),
    [
        # Flower's signed requests add about 30 kB to a device's round, which shows beside an upload of 339 kB.
        ({"fraction-train": 1.0, "top-k-share": 0.01}, 0.12),
        ({"strategy": "gossip", "topology": "full", "top-k-share": 0.05}, 0.05),
    ],
)
def test_the_reported_bytes_are_those_on_the_wire(fleet, tmp_path, method, upload_tolerance):
    settings = SMALL | {"devices": "north,south", "num-clients": 2, "num-server-rounds": 2, "samples-per-client": 10}
    settings |= {"model": "resnet18-gn", "image-size": 32, "compression": "top-k", "eval-samples": 10}
    lines = run_on(fleet, tmp_path, settings | method).metrics
    # The config is written just before the first round, when the devices already have the app's code.
    start, end = ((tmp_path / name).stat().st_mtime for name in ("config.toml", "metrics.jsonl"))
    counted = np.sum([link.counted(start, end) for link in fleet.links.values()], axis=0)
    uploaded, relayed = (sum(line[key] for line in lines) for key in ("bytes_uploaded", "bytes_relayed"))
    assert counted.sum() == pytest.approx(relayed, rel=0.05)
    assert counted[0] == pytest.approx(uploaded, rel=upload_tolerance)
    assert counted[1] == pytest.approx(relayed - uploaded, rel=0.05)


def test_loose_plugins_with_state_travel_with_the_app_and_survive_a_superlink_restart(
    fleet, simulated, start_run, tmp_path
):
    (graph := tmp_path / "my ring.csv").write_text("1,2\n2,3\n3,4\n4,1\n")
    folder = tmp_path / "run"
    process = start_run(folder, PLUGINS | {"topology": graph}, cwd=ROOT / "examples")
    wait_for(lambda: any(folder.glob("checkpoint/round-1-*")) and not any(folder.glob("checkpoint/round-0-*")))
    graph.unlink()
    fleet.restart_superlink()
    kill_tree(process)

    done = fedflower("resume", folder, "--superlink", "fleet", env=fleet.env, cwd=ROOT / "examples")
    assert done.returncode == 0, done.stderr
    assert bits(folder) == bits(finished(simulated["plugins"]).path)
    assert not (folder / "checkpoint" / "state").exists()
    assert [file.parent.name for file in fleet.device_state_dir(2).rglob("round-3.*")] == ["client-2"]
    private = [fleet.server_dir / "state.db", *fleet.device_state_dir(2).rglob("*")]
    assert [path for path in private if path.stat().st_mode & 0o077] == []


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
    assert second["failures"]["3"].startswith("offline")
    assert (last["clients"], last["failures"]) == ([0, 1, 2, 3], {})
    assert last["test_loss"] < first["test_loss"]

    south = status_of(fleet)["south"]
    assert south[:4] == ["1", "online", "run", "4"]
    assert float(south[4]) == pytest.approx(last["client_seconds"]["1"], abs=0.051)
    assert " ".join(south[5:]) == "round 2: exceeded client-timeout = 20 s"


def test_after_renewal_a_new_device_replaces_one_whose_key_no_longer_works(fleet, tmp_path):
    """This changes the fleet, so it comes last."""

    def change(*words):
        done = fedflower("fleet", words[0], fleet.files, *words[1:])
        assert done.returncode == 0, done.stderr

    west = shutil.copytree(fleet.files / "devices/west", tmp_path / "west")
    old_certificate = (west / "ca.crt").read_bytes()
    change("remove", "west")
    change("renew")
    change("add", "centre")
    fleet.restart_superlink()
    fleet.restart_proxy()

    fleet.kill_device(3)
    shutil.copytree(west, fleet.files / "devices/west", dirs_exist_ok=True)
    offset = len(fleet.device_log(3).read_text())
    fleet.start_device(3, wait=False)
    assert fleet.device_process(3).wait(60) != 0
    assert "Failed to activate SuperNode" in fleet.device_log(3).read_text()[offset:]

    (fleet.files / "devices/centre/ca.crt").write_bytes(old_certificate)
    fleet.replace_device(3, "centre")
    run = run_on(fleet, tmp_path / "run", SMALL | {"devices": "centre,north", "num-clients": 2} | ONE_FULL_ROUND)
    assert (run.info["client_names"], run.metrics[0]["clients"]) == (["centre", "north"], [0, 1])
    assert "west" not in status_of(fleet)
