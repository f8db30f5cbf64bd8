"""`fleet add`, `remove`, `status` and `renew`, on a folder of today and on one of the first release."""

import errno
import hashlib
import shutil
import stat
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store
from flwr.proto.node_pb2 import NodeInfo
from typer.testing import CliRunner

from fedflower.base.errors import InputError, RunError
from fedflower.cli.fleet import app
from fedflower.fleet import control, keys
from fedflower.fleet import folder as folder_module
from fedflower.fleet.status import device_statuses, render_statuses
from fedflower.fleet.stored import StoredFleet, options_of
from fedflower.fleet.systemd import read_setting
from tests.support import ROOT

NAMES = ["north", "south", "east"]
DATASET = "/srv/my images 100%"


def fleet(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).output


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def changed(folder, before):
    after = contents(folder)
    return {name for name in before | after if before.get(name) != after.get(name)}


@pytest.fixture(params=["today", "0.1.0", "a30e91a"])
def folder(request, tmp_path):
    """The fixture holds every file of the release's that is no key or certificate. Those kept their format."""
    folder = tmp_path / "my fleet"
    fleet("init", folder, "--host", "fl.example.org", "--port", 8443, "--names", ",".join(NAMES), "--dataset", DATASET)
    if request.param != "today":
        shutil.copytree(ROOT / "tests/fixtures" / f"fleet-{request.param}", folder, dirs_exist_ok=True)
        for pattern in ("operator/credentials.yaml", "server/operator.sha256", "devices/*/policy.example.toml"):
            for file in folder.glob(pattern):
                file.unlink()
    return folder


class Registry:
    """Stands for the SuperLink's list of keys. tests/e2e/test_devices.py has the real one."""

    def __init__(self):
        self.known, self.is_reachable = [], True

    def connect(self, stored):
        if not self.is_reachable:
            raise RunError("Cannot reach the SuperLink.")
        return nullcontext(self)

    def nodes(self):
        return list(self.known)

    def register(self, name, public_key):
        number = max((node.node_id for node in self.known), default=0) + 1
        self.known.append(NodeInfo(node_id=number, name=name, public_key=public_key, status="online"))

    def unregister(self, node_id):
        self.known = [node for node in self.known if node.node_id != node_id]

    def failed_runs(self):
        return []

    def run_folders(self):
        return set()


@pytest.fixture
def registry(folder, monkeypatch):
    registry = Registry()
    monkeypatch.setattr(control, "connect", registry.connect)
    for name in NAMES:
        registry.register(name, StoredFleet(folder).public_key(name))
    return registry


def test_a_new_device_is_like_the_others_and_leaves_them_alone(folder, registry):
    before = contents(folder)
    assert "west (partition-id 3)" in fleet("add", folder, "west")
    own = ["ca.crt", "device.key", "policy.example.toml", "fedflower-supernode-west.service"]
    shared = {"operator/keys/west.pub", "operator/register.sh", "server/roster.json"}
    assert changed(folder, before) == {f"devices/west/{name}" for name in own} | shared
    unit = (folder / "devices/west/fedflower-supernode-west.service").read_text()
    assert all(part in unit for part in ("fl.example.org:8443", "partition-id=3", 'dataset="/srv/my images 100%%"'))
    assert stat.S_IMODE((folder / "devices/west/device.key").stat().st_mode) == 0o600
    assert (folder / "devices/west/ca.crt").read_bytes() == before["ca/ca.crt"]
    assert [node.name for node in registry.known] == [*NAMES, "west"]


def test_without_the_superlink_a_device_is_added_but_not_removed(folder, registry):
    registry.is_reachable = False
    assert "Not registered yet" in fleet("add", folder, "west")
    assert (folder / "operator/register.sh").read_text().endswith("register west keys/west.pub\n")
    before = contents(folder)
    with pytest.raises(RunError):
        fleet("remove", folder, "south")
    assert not changed(folder, before)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["add", "west", "North"], "Two devices are named 'North'"),
        (["add", "west,west"], "Two devices are named 'west'"),
        (["add", "../west"], "cannot name a device"),
        (["remove", "north", "suoth"], "no device 'suoth'.*Did you mean 'south'"),
        (["remove", ""], "no device ''"),
        (["renew", "--ca-key", "nowhere"], "nowhere is not there"),
    ],
)
def test_bad_input_changes_nothing(folder, registry, words, message):
    before = contents(folder)
    with pytest.raises(InputError, match=message):
        fleet(words[0], folder, *words[1:])
    assert (changed(folder, before), len(registry.known)) == (set(), 3)


@pytest.mark.parametrize("words", [["add", "west"], ["renew"]])
def test_a_full_disk_changes_nothing(folder, registry, monkeypatch, words):
    before, create, room = contents(folder), folder_module._create, iter(range(4))

    def create_while_there_is_room(*arguments):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        create(*arguments)

    monkeypatch.setattr(folder_module, "_create", create_while_there_is_room)
    with pytest.raises(OSError, match="No space"):
        fleet(words[0], folder, *words[1:])
    assert not changed(folder, before)


def test_a_removed_device_loses_its_key_and_leaves_its_place_to_the_next(folder, registry):
    assert "--set devices=north,east" in fleet("remove", folder, "South")
    assert [node.name for node in registry.known] == ["north", "east"]
    assert not any(b"south" in name.encode() + content for name, content in contents(folder).items())
    assert "west (partition-id 1)" in fleet("add", folder, "west")


def test_removing_a_device_leaves_the_operators_own_files(folder, registry):
    (folder / "devices/south/contact.txt").write_text("second floor")
    fleet("remove", folder, "south")
    assert contents(folder / "devices/south") == {"contact.txt": b"second floor"}


def test_renewal_makes_the_state_private_and_keeps_the_operators_edits(folder):
    edited = folder / "server/fedflower-superlink.service"
    edited.write_text(edited.read_text().replace("RestartSec=5", "RestartSec=9"))
    for _ in range(2):
        fleet("renew", folder)
    units = [file.read_text().partition("[Service]")[2].splitlines() for file in folder.rglob("*.service")]
    assert [(unit.count("UMask=0077"), unit.count("StateDirectoryMode=0700")) for unit in units] == [(1, 1)] * 4
    assert "RestartSec=9" in edited.read_text()


def test_a_key_of_an_earlier_fleet_is_shown_and_can_be_removed(folder, registry):
    registry.register("north", b"the key of an earlier fleet")
    assert "its key is not in this folder (node 4)" in fleet("status", folder)
    before = contents(folder)
    fleet("remove", folder, 4)
    assert ([node.node_id for node in registry.known], changed(folder, before)) == ([1, 2, 3], {"server/roster.json"})


def test_after_renewal_old_and_new_devices_accept_the_server(folder, monkeypatch):
    before = contents(folder)
    monkeypatch.setattr(keys, "LIFETIME", timedelta(days=2 * 3650))  # as if ten years had passed
    fleet("renew", folder, "--ca-key", (folder / "ca/ca.key").rename(folder.parent / "offline.key"))
    after = contents(folder)
    server = x509.load_pem_x509_certificate(after["server/server.crt"])
    for files, years in ((before, 0), (after, 15)):
        authority = x509.load_pem_x509_certificate(files["devices/east/ca.crt"])
        policy = PolicyBuilder().store(Store([authority])).time(datetime.now(UTC) + timedelta(days=365 * years))
        assert policy.build_server_verifier(x509.DNSName("fl.example.org")).verify(server, [])
    assert {name for name in changed(folder, before) if name.endswith(".key")} == {"ca/ca.key", "server/server.key"}
    assert stat.S_IMODE((folder / "server/server.key").stat().st_mode) == 0o600


def test_renewal_brings_any_folder_to_the_set_up_of_a_new_one(folder, tmp_path):
    def settings(unit):
        options = options_of(command := read_setting(unit.read_text(), "ExecStart"))
        path = [each for each in read_setting(unit.read_text(), "Environment") if each.startswith("PATH=")]
        return command[:3], options, path, read_setting(unit.read_text(), "ExecStartPre")

    new = tmp_path / "new"
    fleet("init", new, "--host", "fl.example.org", "--port", 8443, "--names", ",".join(NAMES), "--dataset", DATASET)
    fleet("renew", folder)
    token = StoredFleet(folder).token()
    fleet("renew", folder)
    assert contents(folder).keys() == contents(new).keys()
    for unit in new.rglob("*.service"):
        renewed, expected = settings(folder / unit.relative_to(new)), settings(unit)
        if node_config := renewed[1].get("--node-config"):  # the first release named no device
            assert set(node_config.split()) <= set(expected[1].pop("--node-config").split())
            del renewed[1]["--node-config"]
        assert renewed == expected
    assert (folder / "server/operator.sha256").read_text().strip() == hashlib.sha256(token.encode()).hexdigest()
    assert stat.S_IMODE((folder / "operator/credentials.yaml").stat().st_mode) == 0o600


def test_another_authoritys_key_renews_nothing(folder):
    (other := folder.parent / "other.key").write_text(keys.make_certificates("fl.example.org")[0].private)
    before = contents(folder)
    with pytest.raises(InputError, match="another authority"):
        fleet("renew", folder, "--ca-key", other)
    assert not changed(folder, before)


def test_units_saved_on_windows_read_the_same(folder):
    expected = StoredFleet(folder).spec()
    for file in [*folder.rglob("*.service"), folder / "server/nginx.conf"]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert StoredFleet(folder).spec() == expected
    assert {device.name: device.node_config["dataset"] for device in expected.devices} == dict.fromkeys(NAMES, DATASET)


def test_status_follows_each_device_by_name_into_its_latest_run(folder, registry):
    def run(name, names, *lines):
        config = SimpleNamespace(device_names=[])
        return SimpleNamespace(path=Path(name), info={"client_names": names}, config=config, metrics=lines)

    newer = run(
        "newer",
        ["east", "north"],
        {"round": 1, "clients": [0, 1], "client_seconds": {"0": 1.0, "1": 2.0}},
        {"round": 2, "clients": [0], "client_seconds": {"0": 3.0}, "failed_clients": [1], "failures": {"1": "offline"}},
    )
    of_the_release = run("older", None, {"round": 9, "clients": [0, 1, 2]})
    registry.known[0].status = "offline"
    table = render_statuses(device_statuses(StoredFleet(folder), registry.known[:2], [newer, of_the_release]))
    assert [" ".join(line.split()) for line in table.splitlines()[1:]] == [
        "north 0 offline newer 1 2.0 round 2: offline",
        "south 1 online older 9 - -",
        "east 2 not registered newer 2 3.0 -",
        "",
        "1 of 3 online.",
    ]
