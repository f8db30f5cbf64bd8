"""An existing Ray cluster: a head that has no CPUs to give, and a worker node. And Ray's logical GPUs."""

import os
import subprocess
import tempfile
from contextlib import ExitStack

import pytest

from fedflower.launch.progress import Display
from fedflower.launch.submission import submit
from fedflower.launch.superlink import private_superlink
from fedflower.runs.reader import load_run
from tests.live_fleet import BIN_DIR, free_ports, kill_tree
from tests.real_flower import SMALL, as_options, bits, environment, fedflower, finished, simulate_all, wait_for

pytestmark = pytest.mark.slow

SETTINGS = SMALL | {"strategy": "gossip", "topology": "ring", "local-rule": "moon"}


@pytest.fixture(scope="module")
def one_machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    return finished(simulate_all(folder, {"run": SETTINGS}, workers=2, gpus=1)["run"])


def test_workers_share_a_logical_gpu(one_machine):
    assert one_machine.info["hardware"]["workers"] == 2
    assert "The workers share 1 GPU" in (one_machine.path.parent / "flower.log").read_text()


def test_an_unused_gpu_is_pointed_out_with_the_flag(tmp_path):
    with private_superlink() as connection, Display(["run"]) as display, open(tmp_path / "log", "w") as log:
        submit(connection, SETTINGS | {"output-dir": str(tmp_path / "run")}, "init-args-num-gpus=1", display, log)
    assert "client-resources-num-gpus=0.25" in (tmp_path / "log").read_text()


def without_access_to(folder):
    """A command prefix under which `folder` is another, empty one. It needs root."""
    prefix = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(folder)]
    return prefix if os.geteuid() == 0 and subprocess.call([*prefix, "true"]) == 0 else []


def test_workers_need_not_share_a_disk(one_machine, tmp_path):
    (private := tmp_path / "private").mkdir()
    (port,) = free_ports(1)
    address = f"127.0.0.1:{port}"
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        cluster = environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, RAY_TMPDIR=scratch, PYTHONUNBUFFERED=1)
        start = [BIN_DIR / "ray", "start", "--block", "--node-ip-address=127.0.0.1", "--object-store-memory=200000000"]
        commands = {
            "head": [*start, "--head", f"--port={port}", "--num-cpus=0", "--include-dashboard=false"],
            "worker": [*without_access_to(private), *start, f"--address={address}", "--num-cpus=2"],
        }
        for name, command in commands.items():
            log = tmp_path / f"{name}.log"
            with open(log, "w") as stream:
                stack.callback(kill_tree, subprocess.Popen(command, env=cluster, stdout=stream, stderr=stream))
            wait_for(lambda log=log: "Ray runtime started" in log.read_text(), 120)
        options = as_options(SETTINGS | {"num-server-rounds": 2})
        done = fedflower("run", "--out", private / "run", *options, env=cluster | {"RAY_ADDRESS": address})
    assert done.returncode == 0, done.stderr
    assert all(line["bytes_relayed"] > line["bytes_total"] for line in load_run(private / "run").metrics)

    # The clients' state came back to the run folder, so the run can go on without the cluster.
    assert fedflower("resume", private / "run", "--rounds", 4).returncode == 0
    assert bits(private / "run") == bits(one_machine.path)
