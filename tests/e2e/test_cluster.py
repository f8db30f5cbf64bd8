"""An existing Ray cluster: a head that has no CPUs to give, and a worker node. And Ray's logical GPUs."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack

import pytest

from fedflower.base.patches import private_ray
from fedflower.launch.progress import Display
from fedflower.launch.simulation import simulation_runtime
from fedflower.runs.reader import load_run
from tests.support.live_fleet import kill_tree
from tests.support.real_flower import SMALL, as_options, bits, environment, fedflower, finished, simulate_all

pytestmark = pytest.mark.slow

SETTINGS = SMALL | {"strategy": "gossip", "topology": "ring", "local-rule": "moon"}
HEAD_AND_WORKER = """
from ray.cluster_utils import Cluster

cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
cluster.add_node(num_cpus=2)
print(cluster.address, flush=True)
input()
cluster.add_node(num_cpus=1, num_gpus=1)
print(flush=True)
input()
"""


@pytest.fixture(scope="module")
def one_machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    return finished(simulate_all(folder, {"run": SETTINGS}, workers=2, gpus=1)["run"])


def test_workers_share_a_logical_gpu(one_machine):
    assert one_machine.info["hardware"]["workers"] == 2
    assert "The workers share 1 GPU" in (one_machine.path.parent / "flower.log").read_text()


def test_an_unused_gpu_is_pointed_out_with_the_flag(tmp_path):
    federation = "num-supernodes=2 client-resources-num-cpus=1 init-args-num-cpus=1 init-args-num-gpus=1"
    with simulation_runtime() as runtime, Display(["run"]) as display, open(tmp_path / "log", "w") as log:
        runtime.submit(SETTINGS | {"output-dir": str(tmp_path / "run")}, federation, display, log)
    assert "client-resources-num-gpus=0.25" in (tmp_path / "log").read_text()


def without_access_to(folder):
    """A command prefix under which `folder` is another, empty one."""
    prefix = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(folder)]
    for command in (prefix, [prefix[0], "--map-root-user", *prefix[1:]]):
        if subprocess.call([*command, "true"]) == 0:
            return command
    pytest.skip("hiding a folder from the workers needs root or user namespaces")


def test_workers_need_not_share_a_disk_and_take_the_gpus_that_the_head_lacks(one_machine, tmp_path):
    (private := tmp_path / "private").mkdir()
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        cluster = environment(**private_ray(), RAY_TMPDIR=scratch)  # its own token must reach it unchanged
        command = [*without_access_to(private), sys.executable, "-c", HEAD_AND_WORKER]
        nodes = subprocess.Popen(command, env=cluster, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        stack.callback(kill_tree, nodes)
        address = nodes.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        options = as_options(SETTINGS | {"num-server-rounds": 2})
        on_it = cluster | {"RAY_ADDRESS": address}
        done = fedflower("run", "--out", private / "run", *options, env=on_it)
        assert done.returncode == 0, done.stderr
        print(file=nodes.stdin, flush=True)
        nodes.stdout.readline()
        done = fedflower("resume", private / "run", "--rounds", 3, env=on_it)
    assert "The workers share 1 GPU" in done.stdout + done.stderr
    assert all(line["bytes_relayed"] > line["bytes_total"] for line in load_run(private / "run").metrics)

    # The clients' state came back to the run folder, so the run can go on without the cluster.
    assert fedflower("resume", private / "run", "--rounds", 4).returncode == 0
    assert bits(private / "run") == bits(one_machine.path)
