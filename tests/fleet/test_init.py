"""The files that `fedflower fleet init` writes, read back by the programs that will use them."""

import ipaddress
import os
import re
import shlex
import shutil
import stat
import subprocess
import tomllib
from pathlib import Path, PurePosixPath

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.verification import PolicyBuilder, Store
from flwr.common.config import parse_config_args
from flwr.superlink.routers.fleet.router import router as flower_fleet_router
from typer.testing import CliRunner

from fedflower.base.errors import InputError
from fedflower.cli.fleet import app
from fedflower.fleet import FleetSpec, make_devices, write_fleet
from fedflower.fleet import folder as folder_module
from fedflower.fleet.services import superlink_service, supernode_service
from tests.support.live_fleet import NGINX, free_ports, nginx_command

AWKWARD = "my fleet; 100%h {é} #1"


def init(folder, *options):
    return CliRunner().invoke(app, ["init", str(folder), *options], catch_exceptions=False)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def setting(unit, key):
    """The words of a unit's setting, by systemd's rules for line breaks, quotes and %."""
    values = re.findall(rf"^{key}=(.*)$", unit.read_text().replace("\\\n", " "), re.MULTILINE)
    assert "%" not in "".join(values).replace("%%", ""), "systemd would expand this"
    return [word.replace("%%", "%") for value in values for word in shlex.split(value)]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleets") / AWKWARD
    previous_umask = os.umask(0)
    try:
        init(folder, "--host", "fleet.example.org", "--names", "north, south", "--dataset", f"/srv/{AWKWARD}")
    finally:
        os.umask(previous_umask)
    return folder


@pytest.fixture
def installed(tmp_path):
    """A fleet whose files lie where its units and proxy expect them, under an awkward path."""
    folder = tmp_path / AWKWARD
    port, superlink_port = free_ports(2)
    fleet = FleetSpec(
        host="127.0.0.1",
        devices=make_devices(1, None),
        port=port,
        superlink_port=superlink_port,
        listen="127.0.0.1",
        install_dir=PurePosixPath(folder),
        bin_dir=PurePosixPath(folder / "bin"),
    )
    return fleet, write_fleet(fleet, folder)


def test_each_folder_holds_just_what_its_owner_needs(written):
    expected = {
        ".": [".gitignore"],
        "ca": ["ca.crt", "ca.key"],
        "server": [
            "ca.crt",
            "server.crt",
            "server.key",
            "operator.sha256",
            "roster.json",
            "nginx.conf",
            "fedflower-superlink.service",
        ],
        "operator": ["ca.crt", "config.toml", "credentials.yaml", "register.sh", "keys/north.pub", "keys/south.pub"],
        "devices/north": ["ca.crt", "device.key", "fedflower-supernode-north.service", "policy.example.toml"],
        "devices/south": ["ca.crt", "device.key", "fedflower-supernode-south.service", "policy.example.toml"],
    }
    assert set(contents(written)) == {str(Path(part, name)) for part, names in expected.items() for name in names}


def test_private_keys_are_private_whatever_the_umask(written):
    private = [written / name for name, data in contents(written).items() if b"PRIVATE KEY" in data]
    private.append(written / "operator/credentials.yaml")
    assert [stat.S_IMODE(path.stat().st_mode) for path in private] == [0o600] * 5


def test_what_the_services_write_is_for_their_user_alone(written):
    units = [file.read_text().partition("[Service]")[2].splitlines() for file in written.rglob("*.service")]
    assert [{"UMask=0077", "StateDirectoryMode=0700"} <= set(unit) for unit in units] == [True] * 3


def test_each_device_has_its_own_ecdsa_key(written):
    public_keys = []
    for name in ("north", "south"):
        key = serialization.load_ssh_private_key((written / "devices" / name / "device.key").read_bytes(), None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        public_keys.append(serialization.load_ssh_public_key((written / f"operator/keys/{name}.pub").read_bytes()))
        assert public_keys[-1] == key.public_key()
    assert public_keys[0] != public_keys[1]


@pytest.mark.parametrize(
    ("host", "subject", "address"),
    [
        ("Fleet.example.org", x509.DNSName("fleet.example.org"), "Fleet.example.org:443"),
        ("192.0.2.5", x509.IPAddress(ipaddress.ip_address("192.0.2.5")), "192.0.2.5:443"),
        ("2001:db8::5", x509.IPAddress(ipaddress.ip_address("2001:db8::5")), "[2001:db8::5]:443"),
    ],
)
def test_the_certificate_is_valid_for_the_host_and_for_loopback(tmp_path, host, subject, address):
    init(tmp_path, "--host", host, "--devices", "1")
    authority = x509.load_pem_x509_certificate((tmp_path / "devices/device-0/ca.crt").read_bytes())
    server = x509.load_pem_x509_certificate((tmp_path / "server/server.crt").read_bytes())
    for name in (subject, x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")):
        verifier = PolicyBuilder().store(Store([authority])).build_server_verifier(name)
        assert verifier.verify(server, []) == [server, authority]
    assert f"--superlink={address}" in setting(next(tmp_path.glob("devices/*/*.service")), "ExecStart")


def test_the_superlink_is_closed_to_the_network_and_to_strangers(written):
    assert {
        "--host=127.0.0.1",
        "--enable-supernode-auth",
        "--ssl-keyfile=/etc/fedflower/server/server.key",
        "--database=/var/lib/fedflower/server/state.db",
        "--disable-runtime-dependency-installation",
    } <= set(setting(written / "server/fedflower-superlink.service", "ExecStart"))


def test_every_unit_restarts_and_sends_no_telemetry(written):
    units = list(written.rglob("*.service"))
    assert len(units) == 3
    for unit in units:
        assert setting(unit, "Restart") == ["always"]
        assert setting(unit, "User") == ["fedflower"]
        assert {"FLWR_TELEMETRY_ENABLED=0", "FLWR_DISABLE_UPDATE_CHECK=1"} <= set(setting(unit, "Environment"))


def test_only_a_devices_unit_makes_the_files_of_a_gpu(written):
    assert "-+/usr/bin/nvidia-modprobe" in setting(next(written.glob("devices/*/*.service")), "ExecStartPre")
    assert setting(written / "server/fedflower-superlink.service", "ExecStartPre") == []


def test_flower_reads_a_devices_place_and_paths_from_its_unit(written):
    command = setting(written / "devices/south/fedflower-supernode-south.service", "ExecStart")
    assert parse_config_args([command[command.index("--node-config") + 1]]) == {
        "partition-id": 1,
        "device-name": "south",
        "state-dir": "/var/lib/fedflower/devices/south/state",
        "dataset": f"/srv/{AWKWARD}",
    }


def test_units_hold_the_commands_that_the_live_tests_run(installed):
    fleet, folder = installed
    for service in (superlink_service(fleet), supernode_service(fleet, fleet.devices[0])):
        (unit,) = folder.rglob(f"{service.name}.service")
        assert setting(unit, "ExecStart") == service.command
        assert dict(word.split("=", 1) for word in setting(unit, "Environment")) == service.environment


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(installed):
    _, folder = installed
    (folder / "bin").mkdir()
    (folder / "bin/fedflower").touch(mode=0o755)
    units = list(folder.rglob("*.service"))
    result = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "fedflower-" not in result.stderr  # a setting that systemd ignores is only a warning


@pytest.mark.skipif(not Path(NGINX).exists(), reason="nginx is not installed")
def test_nginx_accepts_the_config(installed, tmp_path):
    _, folder = installed
    site = shutil.copy(folder / "server/nginx.conf", tmp_path)
    result = subprocess.run([*nginx_command(site, tmp_path / "nginx"), "-t"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_proxy_forwards_flowers_fleet_routes_but_for_registration(written):
    config = (written / "server/nginx.conf").read_text()
    needed = {route.path for route in flower_fleet_router.routes if not route.path.endswith("register-node")}
    assert set(re.findall(r"location = (\S+)", config)) == needed
    assert set(re.findall(r"proxy_pass https://\w+(.*);", config)) == needed


def test_the_operator_connects_on_loopback(written):
    assert tomllib.loads((written / "operator/config.toml").read_text())["superlink"] == {
        "fleet": {"address": "127.0.0.1:8000", "root-certificates": str(written / "operator/ca.crt")}
    }


@pytest.mark.parametrize(
    ("flwr_body", "status", "output"),
    [
        (
            'test -f "$FLWR_HOME/config.toml" && test -f "$3" && echo "$@"',
            0,
            "north: supernode register keys/north.pub fleet --name north\n"
            "south: supernode register keys/south.pub fleet --name south\n",
        ),
        ("echo Public key already in use.; exit 1", 0, "north: already registered\nsouth: already registered\n"),
        ("echo Unavailable; exit 1", 1, "north: not registered\nUnavailable\n"),
    ],
)
def test_the_register_script_reports_each_device(written, tmp_path, flwr_body, status, output):
    (tmp_path / "flwr").write_text(f"#!/bin/sh\n{flwr_body}\n")
    (tmp_path / "flwr").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    result = subprocess.run([written / "operator/register.sh"], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (status, output)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "either --devices"),
        (["--devices", "2", "--names", "a,b"], "either --devices"),
        (["--devices", "0"], "1 to 10000"),
        (["--devices", "1000000000000"], "1 to 10000"),
        (["--names", "edge,Edge"], "Two devices"),
        *((["--names", name], "cannot name a device") for name in ["", "a,,b", "../a", "a b", "-a", "$(a)", "a\nb"]),
        *(
            (["--devices", "1", "--host", host], "neither a DNS name")
            for host in ["", "a:443", "https://a", "a;b", "a\n", "10.0.0.256", "fe80::1%a;b", "*.a"]
        ),
        (["--devices", "1", "--host", "0.0.0.0"], "cannot connect"),
        (["--devices", "1", "--port", "0"], "1 to 65535"),
        (["--devices", "1", "--port", "8000"], "port of its own"),
        (["--devices", "1", "--listen", "a;"], "not an IP address"),
        (["--devices", "1", "--user", "a\nUser=root"], "not an account name"),
        (["--devices", "1", "--dataset", "images"], "absolute path"),
        (["--devices", "1", "--bin-dir", "/a:/b"], "goes on PATH"),
        *(
            (["--devices", "1", option, f"/a{character}b"], "cannot carry")
            for option in ["--dataset", "--install-dir", "--bin-dir"]
            for character in "\n\"'\\$"
        ),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        init(tmp_path / "fleet", "--host", "fleet.example.org", *options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("target", [".", "ca/ca.key"])
def test_nothing_is_overwritten(written, target):
    before = contents(written)
    with pytest.raises(InputError, match="nothing is overwritten"):
        init(written / target, "--host", "fleet.example.org", "--devices", "1")
    assert contents(written) == before


def test_a_failed_write_leaves_no_half_fleet(tmp_path, monkeypatch):
    create = folder_module._create

    def fill_disk(path, text, mode):
        if path.name == "device.key":
            raise OSError("No space left on device")
        create(path, text, mode)

    monkeypatch.setattr(folder_module, "_create", fill_disk)
    with pytest.raises(OSError, match="No space"):
        init(tmp_path, "--host", "fleet.example.org", "--devices", "1")
    assert not any(tmp_path.iterdir())


def test_the_printed_steps_quote_the_folder(tmp_path):
    output = init(tmp_path / "it's mine", "--host", "fleet.example.org", "--devices", "1").output
    (line,) = (line for line in output.splitlines() if "register.sh" in line)
    assert shlex.split(line) == [str(tmp_path / "it's mine/operator/register.sh")]


@pytest.mark.parametrize("command", [[], ["init"], ["add"], ["remove"], ["status"], ["renew"], ["serve"]])
def test_help_gives_an_example(command):
    example = rf"Example:\n +fedflower fleet {command[0] if command else 'init'} "
    assert re.search(example, CliRunner().invoke(app, [*command, "--help"]).output)
