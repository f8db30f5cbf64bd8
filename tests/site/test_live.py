"""Two devices and their server, from the units' command lines. The tests share one fleet, and build on each other."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from typer.testing import CliRunner

from fedflower.cli import fleet as fleet_commands
from fedflower.cli import site as site_commands
from fedflower.launch.staging import stage_app
from fedflower.runs.reader import load_run
from tests.support import ROOT
from tests.support.images import write_images
from tests.support.live_fleet import LiveFleet, kill_tree, write_app
from tests.support.real_flower import FEDFLOWER, SMALL, as_options, family, rounds_recorded, wait_for

pytestmark = pytest.mark.slow

NAMES = ["north", "south"]
GOOD = SMALL | {"num-clients": 2, "num-server-rounds": 2, "fraction-train": 1.0, "join-timeout": 100}
KNOCK = ROOT / "tests/support/other_fleet_user.py"
TRIPWIRE = 'open("it-ran", "w").close()\n'
PLUGIN = f"""from torch import nn
{TRIPWIRE}
def build(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 100), nn.Linear(100, classes))
"""
OTHER_APP = f"""
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

{TRIPWIRE}
server = ServerApp()
client = ClientApp()


@server.main()
def main(grid, context):
    for reply in grid.send_and_receive([Message(RecordDict(), node, "train") for node in grid.get_node_ids()]):
        print(reply.error.reason)
"""
LIGHT_INSTALL = """
import os, sys
from importlib.machinery import PathFinder


class Light(PathFinder):
    @classmethod
    def find_spec(cls, name, *where):
        return None if name in ("ray", "matplotlib") else super().find_spec(name, *where)


if os.path.basename(os.path.dirname(os.getcwd())) == "devices":
    sys.meta_path[sys.meta_path.index(PathFinder)] = Light
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Its devices cannot import what the light install leaves out."""
    (hooks := tmp_path_factory.mktemp("hooks")).joinpath("sitecustomize.py").write_text(LIGHT_INSTALL)
    environment = {"PYTHONPATH": f"{hooks}:{ROOT}"}
    with LiveFleet(tmp_path_factory.mktemp("fleet"), 2, env=environment, relayed=[0], names=NAMES) as live:
        yield live


def site(fleet, index, *words, **options):
    arguments = [*words, "--device", str(fleet.device_folder(index))]
    return CliRunner().invoke(site_commands.app, arguments, catch_exceptions=False, **options).output


def status_lines(fleet):
    output = CliRunner().invoke(fleet_commands.app, ["status", str(fleet.files)], catch_exceptions=False).output
    return output.splitlines()[1:3]


def start(fleet, folder, settings):
    command = [*FEDFLOWER, "run", "--superlink", "fleet", "--out", folder / "run", *as_options(settings)]
    return subprocess.Popen(command, env=fleet.env, cwd=folder, stderr=subprocess.PIPE, text=True)


def assert_no_trace(fleet):
    written = {path.name for path in (fleet.folder / "state" / "devices").rglob("*") if path.is_file()}
    assert written <= {"site-log.jsonl", "offered-plugins.json"}
    assert fleet.trainers(0) == fleet.trainers(1) == []


def test_another_app_is_refused(fleet, tmp_path):
    said = fleet.flwr("run", write_app(tmp_path / "other", OTHER_APP), "fleet", "--stream").stdout
    assert said.count("refused: It runs only fedflower, and not the app fedflower/other.") == 2, said
    assert (fleet.server_dir / "it-ran").exists()
    assert_no_trace(fleet)


def test_a_bundle_with_one_changed_line_is_refused_by_name(fleet, tmp_path):
    app = stage_app(tmp_path / "app")
    with (app / "fedflower/client_app.py").open("a") as code:
        code.write(TRIPWIRE)
    said = fleet.flwr("run", str(app), "fleet", "--stream", "-c", "num-clients=2").stdout
    for index, name in enumerate(NAMES):
        refusal = (
            rf"Device {name} \(partition-id {index}\) is refused. The run's code differs .* fedflower/client_app.py"
        )
        assert re.search(refusal, said), said
    assert_no_trace(fleet)
    wait_for(lambda: all("fedflower/client_app.py" in line for line in status_lines(fleet)), 30)


def test_settings_that_the_policy_forbids_are_refused(fleet, tmp_path):
    images = write_images(tmp_path / "images", {"a": 50, "b": 50}, 8)
    (tmp_path / "my_net.py").write_text(PLUGIN)
    runs = [
        {"model": "os:system", "dataset": "devices", "num-clients": 2},  # the server builds its model after the devices
        GOOD | {"dataset": str(images)},
        GOOD | {"model": "my_net:build"},
    ]
    (queue := tmp_path / "queue").write_text(json.dumps(runs))
    app = stage_app(tmp_path / "app")
    shutil.copy(tmp_path / "my_net.py", app)
    project = app / "pyproject.toml"
    project.write_text(project.read_text().replace('"fedflower/**/*.py",', '"fedflower/**/*.py", "my_net.py",'))
    said = fleet.flwr("run", str(app), "fleet", "--stream", "-c", f"queue='{queue}'", timeout=240).stdout
    for name in NAMES:
        for reason in (
            "The plug-in os:system is not approved there",
            f"Its policy's `folders` and `downloads` do not allow dataset = {images}",
            "The plug-in my_net:build is not approved there",
        ):
            assert re.search(rf"Device {name} .* is refused. {re.escape(reason)}", said), said
            assert f"Refused   1 x {reason}" in site(fleet, NAMES.index(name), "log")
    assert_no_trace(fleet)


@pytest.fixture(scope="module")
def approved_run(fleet, tmp_path_factory):
    """The next good run, with the plug-in that was just refused. Another user looks for a way in meanwhile."""
    assert "Awaiting approval  my_net:build" in site(fleet, 0, "status")
    shown = [site(fleet, index, "approve", input="y\n") for index in range(2)]
    (folder := tmp_path_factory.mktemp("operator")).joinpath("my_net.py").write_text(PLUGIN)
    process, doors = start(fleet, folder, GOOD | {"model": "my_net:build"}), None
    try:
        wait_for(lambda: rounds_recorded(folder / "run") or process.poll() is not None)
        assert process.poll() is None, process.stderr.read()
        on_server, on_device = family(fleet.superlink_process()), family(fleet.device_process(0))
        commands = [" ".join(each.cmdline()) for each in on_server]
        sockets = [socket for each in on_device for socket in each.net_connections("all")]
        if os.geteuid() == 0:
            (trainer,) = {socket.laddr for socket in sockets if isinstance(socket.laddr, str) and socket.laddr}
            arguments = [fleet.ca_certificate, str(fleet.spec.superlink_port), trainer]
            doors = json.loads(subprocess.check_output([sys.executable, "-P", KNOCK, *arguments]))
        assert process.wait(240) == 0, process.stderr.read()
    finally:
        kill_tree(process)
    return SimpleNamespace(folder=folder, shown=shown, doors=doors, commands=commands, sockets=sockets)


def test_an_approved_plugin_runs(fleet, approved_run):
    assert all(line in approved_run.shown[0] for line in PLUGIN.splitlines())
    assert [line["clients"] for line in load_run(approved_run.folder / "run").metrics] == [[0, 1]] * 2
    assert len(list((fleet.folder / "state" / "devices").rglob("it-ran"))) == 2
    assert not any("refused" in line for line in status_lines(fleet))


def test_another_user_can_neither_start_a_run_nor_fetch_a_task(fleet, approved_run, tmp_path):
    assert not [socket for socket in approved_run.sockets if socket.status == psutil.CONN_LISTEN]
    (server_app,) = (command for command in approved_run.commands if "flwr-serverapp" in command)
    assert not re.search("[0-9a-f]{32}", server_app)

    shutil.copy(fleet.files / "operator/config.toml", tmp_path)
    refused = fleet.flwr("run", write_app(tmp_path / "other", OTHER_APP), "fleet", FLWR_HOME=str(tmp_path))
    assert refused.returncode != 0 and "needs the operator's credential" in " ".join(refused.stdout.split())

    if approved_run.doors is None:
        pytest.skip("only root can become another user")
    doors = dict(approved_run.doors)
    assert doors.pop("trainer") == errno.EACCES
    assert doors == {route: 403 if "/control/" in route else 401 for route in doors}


def test_after_an_edit_the_plugin_is_refused_again(fleet, approved_run, tmp_path):
    (tmp_path / "my_net.py").write_text(PLUGIN.replace("it-ran", "the-edit-ran"))
    process = start(fleet, tmp_path, GOOD | {"model": "my_net:build"})
    said = process.communicate(timeout=240)[1]
    assert process.returncode != 0
    assert said.count("The plug-in my_net:build has changed since its staff approved it") == 2, said
    assert not list((fleet.folder / "state" / "devices").rglob("the-edit-ran"))
    assert "the-edit-ran" in site(fleet, 0, "approve", input="n\n")


def test_the_log_accounts_for_the_bytes_on_the_wire(fleet, approved_run):
    """This stops a device, so it comes last."""
    fleet.device_process(0).terminate()
    assert fleet.device_process(0).wait(60) == 0
    log, run = site(fleet, 0, "log"), load_run(approved_run.folder / "run")
    total = [int(number.replace(",", "")) for number in re.search(r"In all: (\S+) bytes sent, (\S+) ", log).groups()]
    assert total == pytest.approx(fleet.links[0].counted(), rel=0.01)

    own = log.partition(f"Run {run.info['id']}")[2].partition("\n\n")[0]
    assert "model = my_net:build" in own
    weights = 4 * (193 * 100 + 101 * 10)
    assert float(re.search(r"2 x a model update, (\S+) kB", own)[1]) == pytest.approx(2 * weights / 1000, rel=0.01)
    details = site(fleet, 0, "log", run.info["id"][:8])
    assert "Sent a model update in round 2" in details and "train_loss = " in details
