"""The generated proxy, in front of a real SuperLink: devices get through, and nobody else does."""

import http.client
import json
import re
import ssl
import time

import psutil
import pytest
import tomli_w
from flwr.proto.message_pb2 import PushObjectRequest

from fedflower.fleet.proxy import DEVICE_ROUTES
from fedflower.fleet.stored import StoredFleet
from tests.support.live_fleet import LiveFleet, write_app
from tests.support.real_flower import wait_for

pytestmark = pytest.mark.slow

MEMBER, STRANGER = 0, 1
DATASET = "/srv/my images; 100% é"
REFUSAL = "serves devices only"

ECHO_APP = """
import json
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()


@client.query()
def negate(message, context):
    (array,) = message.content["arrays"].to_numpy_ndarrays()
    content = RecordDict({"arrays": ArrayRecord([-array]), "node": ConfigRecord(dict(context.node_config))})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    array = np.random.default_rng(0).random(12_500_000, dtype=np.float32)
    (node,) = grid.get_node_ids()
    message = Message(RecordDict({"arrays": ArrayRecord([array])}), dst_node_id=node, message_type="query")
    (reply,) = grid.send_and_receive([message], timeout=100)
    (answer,) = reply.content["arrays"].to_numpy_ndarrays()
    result = {"bytes": answer.nbytes, "exact": np.array_equal(answer, -array), "node": dict(reply.content["node"])}
    Path("echo.json").write_text(json.dumps(result))
"""

LOCKING_APP = """
import sqlite3
import threading

from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()


@client.query()
def answer(message, context):
    return Message(RecordDict(), reply_to=message)


@server.main()
def main(grid, context):
    from fedflower.strategies import WindowedGrid

    windowed, (node,) = WindowedGrid(grid, None), grid.get_node_ids()
    database = sqlite3.connect("state.db", check_same_thread=False)
    database.execute("BEGIN IMMEDIATE")
    threading.Timer(10, database.close).start()
    (reply,) = windowed.send_and_receive([Message(RecordDict(), node, "query")], timeout=100)
    if reply.has_content():
        open("answered", "w").close()
"""


LATER_APP = LOCKING_APP.partition("    from fedflower")[0] + '    open("started", "w").close()'


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    own = {MEMBER: {"dataset": DATASET}}
    with LiveFleet(folder, devices=2, node_config=own, unregistered=[STRANGER], plain=[MEMBER]) as live:
        yield live


@pytest.fixture(scope="module")
def echo_app(tmp_path_factory):
    return write_app(tmp_path_factory.mktemp("apps") / "echo", ECHO_APP)


@pytest.fixture
def outsider_home(fleet, tmp_path):
    """A Flower connection to the proxy, with the CA certificate that every device holds."""
    connection = {"address": fleet.spec.public_address, "root-certificates": str(fleet.ca_certificate)}
    (tmp_path / "config.toml").write_text(tomli_w.dumps({"superlink": {"proxy": connection}}))
    return str(tmp_path)


def request(fleet, path, method="POST", body=b"", port=None, headers=None):
    """Send `path` exactly as it is spelled; httpx would tidy it first."""
    context = ssl.create_default_context(cafile=fleet.ca_certificate)
    connection = http.client.HTTPSConnection(fleet.spec.host, port or fleet.spec.port, context=context, timeout=30)
    try:
        connection.request(method, path, body, {"Content-Type": "application/protobuf", **(headers or {})})
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")
    finally:
        connection.close()


def paths_seen_by_superlink(fleet):
    return set(re.findall(r'"[A-Z]+ (\S+) HTTP/1', fleet.superlink_log.read_text()))


def test_a_device_exchanges_50_mb_through_the_proxy(fleet, echo_app):
    run = fleet.flwr("run", echo_app, "fleet", "--stream", timeout=180)
    result = fleet.server_dir / "echo.json"
    assert result.exists(), run.stdout
    node_config = {"partition-id": MEMBER, "state-dir": str(fleet.device_state_dir(MEMBER)), "dataset": DATASET}
    node_config["device-name"] = "device-0"
    assert json.loads(result.read_text()) == {"bytes": 50_000_000, "exact": True, "node": node_config}


def test_a_locked_database_ends_neither_the_run_nor_a_device_nor_the_start_of_later_runs(fleet, tmp_path):
    assert fleet.flwr("run", write_app(tmp_path / "locking", LOCKING_APP), "fleet").returncode == 0
    wait_for((fleet.server_dir / "answered").exists, 120)
    assert re.search(r"/v1/fleet/.*database is locked", fleet.superlink_log.read_text())
    assert re.search(r"/v1/runtime/.*database is locked", fleet.superlink_log.read_text())
    fleet.flwr("run", write_app(tmp_path / "later", LATER_APP), "fleet", "--stream")
    assert (fleet.server_dir / "started").exists()


def test_an_unregistered_device_is_refused(fleet):
    fleet.start_device(STRANGER, wait=False)
    assert fleet.device_process(STRANGER).wait(timeout=60) != 0
    log = fleet.device_log(STRANGER).read_text()
    assert "Failed to activate SuperNode" in log
    assert "SuperNode ID" not in log


def test_the_proxy_starts_no_run(fleet, echo_app, outsider_home):
    before = fleet.superlink_log.read_text().count("StartRun")
    result = fleet.flwr("run", echo_app, "proxy", FLWR_HOME=outsider_home)
    assert result.returncode != 0
    assert REFUSAL in result.stdout
    assert fleet.superlink_log.read_text().count("StartRun") == before


def test_the_proxy_registers_no_node(fleet, outsider_home):
    key = fleet.files / "operator" / "keys" / f"device-{STRANGER}.pub"
    result = fleet.flwr("supernode", "register", str(key), "proxy", FLWR_HOME=outsider_home)
    assert result.returncode != 0
    assert REFUSAL in result.stdout


def test_the_control_route_that_the_next_test_spells_is_real(fleet):
    credential = {"Authorization": f"Bearer {StoredFleet(fleet.files).token()}"}
    assert request(fleet, "/v1/control/list-runs", port=fleet.spec.superlink_port, headers=credential)[0] == 200


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/list-runs",
        "//v1//control/list-runs",
        "/v1/%63ontrol/list-runs",
        "/v1/fleet/../control/list-runs",
        "/v1/fleet/%2e%2e/control/list-runs",
        "/v1/fleet/get-run/..%2f..%2fcontrol/list-runs",
        "/v1/fleet/get-run%3f/../../control/list-runs",
        "/v1/fleet/get-run;/v1/control/list-runs",
        "/v1/control/list-runs?/v1/fleet/get-run",
        "/v1/control/list-runs#/../../fleet/get-run",
        "/v1/runtime/acquire-task",
        "/v1/fleet/register-node",
        "/v1/fleet/unregister-node",
        "/docs",
        "/health",
    ],
)
def test_the_proxy_itself_answers_other_paths(fleet, path):
    status, text = request(fleet, path)
    assert status == 404
    assert REFUSAL in text


@pytest.mark.parametrize("path", ["/v1/control/../fleet/get-run", "/v1/control/list-runs%3f/../../fleet/get-run"])
def test_a_detour_reaches_the_superlink_as_the_device_route(fleet, path):
    assert request(fleet, path)[0] == 401
    seen = paths_seen_by_superlink(fleet)
    assert "/v1/fleet/get-run" in seen
    assert not any(".." in path for path in seen)


@pytest.mark.parametrize("route", DEVICE_ROUTES)
def test_device_routes_need_a_key_and_post(fleet, route):
    assert request(fleet, route)[0] == 401
    assert request(fleet, route, method="GET")[0] == 403


def test_only_uploads_may_be_large(fleet):
    size = 50_000_000
    assert request(fleet, "/v1/fleet/get-run", headers={"Content-Length": str(size)})[0] == 413
    # Only the SuperLink says 401, and only after it has read the whole body.
    upload = PushObjectRequest(object_content=bytes(size)).SerializeToString()
    assert request(fleet, "/v1/fleet/push-object", body=upload)[0] == 401


def test_registering_again_changes_nothing(fleet):
    result = fleet.run_register_script()
    assert (result.returncode, result.stdout) == (0, "device-0: already registered\n")


def test_flower_listens_on_loopback_only(fleet):
    for process in (fleet.superlink_process(), fleet.device_process(MEMBER)):
        sockets = psutil.Process(process.pid).net_connections()
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_a_device_outlives_a_superlink_restart_and_rejoins_after_a_kill(fleet):
    node_id = fleet.node_ids[MEMBER]
    fleet.kill_superlink()
    offset = len(fleet.device_log(MEMBER).read_text())

    def device_logs(text):
        deadline = time.monotonic() + 60
        while text not in fleet.device_log(MEMBER).read_text()[offset:] and time.monotonic() < deadline:
            time.sleep(0.1)
        return time.monotonic() < deadline

    assert device_logs("retrying")  # the proxy's 502 is no reason to give up
    fleet.start_superlink()
    assert device_logs("Connection successful")

    fleet.kill_device(MEMBER, sign_out=True)
    fleet.start_device(MEMBER)
    assert fleet.node_ids[MEMBER] == node_id
