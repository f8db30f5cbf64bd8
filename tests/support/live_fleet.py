"""A real fleet on loopback: a SuperLink, nginx and SuperNodes, started from what `fleet init` generates."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path, PurePosixPath
from typing import Self

import psutil
import tomli_w

from fedflower.fleet import Device, FleetSpec, layout, write_fleet
from fedflower.fleet.control import connect
from fedflower.fleet.services import NO_TELEMETRY, Service, superlink_service, supernode_service
from fedflower.fleet.spec import LOOPBACK
from fedflower.fleet.stored import StoredFleet
from fedflower.fleet.systemd import read_setting, render_unit
from fedflower.site.approval import Candidate
from tests.support.real_flower import alive
from tests.support.relay import Relay

BIN_DIR = Path(sys.executable).parent
NGINX = shutil.which("nginx") or "/usr/sbin/nginx"  # sbin is not on an ordinary user's PATH
RESTART_SECONDS = 5  # as in the units

_NGINX_MAIN = """\
{user}
daemon off;
pid nginx.pid;
error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    include "{site}";
}}
"""

_APP_PROJECT = """
[project]
name = "{name}"
version = "1.0.0"
description = "A light app"
dependencies = []

[tool.flwr.app]
publisher = "fedflower"

[tool.flwr.app.components]
serverapp = "{name}:server"
clientapp = "{name}:client"
"""


def write_app(folder: Path, code: str) -> str:
    """A Flower app of one module, which defines `server` and `client`."""
    folder.mkdir()
    (folder / "pyproject.toml").write_text(_APP_PROJECT.format(name=folder.name))
    (folder / f"{folder.name}.py").write_text(code)
    return str(folder)


def nginx_command(site: Path, folder: Path) -> list[str]:
    """Wrap a generated config in a main one that writes only into `folder`, and return the command that runs it."""
    folder.mkdir(parents=True, exist_ok=True)
    # Root's workers would become `nobody`, who cannot enter a test's folder.
    user = "user root;" if os.geteuid() == 0 else ""
    (folder / "main.conf").write_text(_NGINX_MAIN.format(user=user, site=site))
    return [NGINX, "-e", "stderr", "-p", str(folder), "-c", str(folder / "main.conf")]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


def kill_tree(process: subprocess.Popen) -> None:
    """SIGKILL a process and its descendants. Flower starts some in new sessions, so a process group would miss them."""
    if process.poll() is not None:
        return
    frozen, waiting = [], [psutil.Process(process.pid)]
    while waiting:
        member = waiting.pop()
        with contextlib.suppress(psutil.NoSuchProcess):
            member.suspend()  # so that it starts no child, and cleans up after none
            frozen.append(member)
            waiting += member.children()
    for member in frozen:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    # A dying process may still hold its port, or a folder's lock.
    deadline = time.monotonic() + 10
    while alive(frozen) and time.monotonic() < deadline:
        time.sleep(0.02)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


class LiveFleet:
    """Entering starts everything and waits until the devices are online. Leaving kills every process.

    `node_config` gives devices, by index, further keys. `env` reaches every process. Devices in `unregistered` get a
    key, but are neither registered nor started. Those in `relayed` connect through one of `links`. Those in `plain`
    are plain `flower-supernode`s, which run any app. Every other device has `policy`, and has approved the plug-ins in
    `approved`. Nothing restarts a process that ends; a test does that.
    """

    def __init__(
        self,
        folder: Path,
        devices: int = 4,
        node_config: Mapping[int, Mapping[str, object]] | None = None,
        env: Mapping[str, str] | None = None,
        unregistered: Iterable[int] = (),
        relayed: Iterable[int] = (),
        names: Sequence[str] = (),
        plain: Iterable[int] = (),
        policy: Mapping[str, object] | None = None,
        approved: Sequence[str] = (),
    ) -> None:
        self.folder = Path(folder).resolve()
        self.files = self.folder / "fleet"
        self.logs = self.folder / "logs"
        self.ca_certificate = self.files / layout.OPERATOR / layout.CA_CERTIFICATE
        self.node_ids: dict[int, int] = {}
        self._registered = sorted(set(range(devices)) - set(unregistered))
        self._overrides = dict(env or {})
        self._processes: dict[Path, subprocess.Popen] = {}  # by log file
        self._log_offsets: dict[Path, int] = {}

        self._policy, self._approved = dict(policy or {}), approved

        proxy_port, superlink_port, *device_ports = free_ports(devices + 2)
        self._plain_ports = {index: device_ports[index] for index in plain}
        configs = {
            index: {key: str(value) if isinstance(value, Path) else value for key, value in config.items()}
            for index, config in (node_config or {}).items()
        }
        self.links = {index: Relay(proxy_port) for index in relayed}
        names = [*names, *(f"device-{index}" for index in range(len(names), devices))]
        self.spec = FleetSpec(
            host=LOOPBACK,
            devices=tuple(Device(names[i], i, configs.get(i, {})) for i in range(devices)),
            port=proxy_port,
            superlink_port=superlink_port,
            listen=LOOPBACK,
            bin_dir=PurePosixPath(BIN_DIR),
            install_dir=PurePosixPath(self.files),
            state_dir=PurePosixPath(self.folder / "state"),
        )
        self.env = {
            **os.environ,
            **NO_TELEMETRY,
            **dict.fromkeys(["no_proxy", "NO_PROXY"], f"{LOOPBACK},localhost"),
            "PATH": os.pathsep.join([str(BIN_DIR), os.environ.get("PATH", os.defpath)]),
            "FLWR_HOME": str(self.files / layout.OPERATOR),
            **self._overrides,
        }

    def __enter__(self) -> Self:
        write_fleet(self.spec, self.files)
        self.logs.mkdir(exist_ok=True)
        for index in range(len(self.spec.devices)):
            if self._policy:
                self.policy_file(index).write_text(tomli_w.dumps(self._policy))
            for spec in self._approved:
                Candidate.find(spec, {}).approve(self.policy_file(index))
        try:
            self.start_superlink()
            self._start_proxy()
            self._register_devices()
            for index in self._registered:
                self.start_device(index, wait=False)
            for index in self._registered:
                self.wait_until_online(index)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for process in reversed(self._processes.values()):
            kill_tree(process)
        for link in self.links.values():
            link.close()

    # The operator

    def flwr(self, *arguments: str, timeout: float = 120, **env: str) -> subprocess.CompletedProcess[str]:
        """Run `flwr` as the operator. `stdout` holds both streams."""
        return self._run(["flwr", *arguments], timeout, env)

    def run_register_script(self) -> subprocess.CompletedProcess[str]:
        return self._run([str(self.files / layout.OPERATOR / layout.REGISTER_SCRIPT)], 60 * len(self.spec.devices), {})

    # The server

    @property
    def superlink_log(self) -> Path:
        return self.logs / "superlink.log"

    @property
    def proxy_log(self) -> Path:
        return self.logs / "nginx.log"

    @property
    def server_dir(self) -> Path:
        """The ServerApp's working directory."""
        return Path(superlink_service(self.spec).working_dir)

    def superlink_process(self) -> subprocess.Popen:
        return self._processes[self.superlink_log]

    def start_superlink(self) -> None:
        self._start_service(superlink_service(self.spec), self.superlink_log)
        self._wait_for_port(self.spec.superlink_port, self.superlink_log)

    def kill_superlink(self) -> None:
        """SIGKILL the SuperLink and any ServerApp."""
        kill_tree(self.superlink_process())

    def restart_superlink(self) -> None:
        """Kill the SuperLink and start it on the same database. Devices reconnect by themselves."""
        self.kill_superlink()
        self.start_superlink()

    def restart_proxy(self) -> None:
        kill_tree(self._processes[self.proxy_log])
        self._start_proxy()

    # The devices

    def device_log(self, index: int) -> Path:
        return self.logs / f"device-{index}.log"

    def device_folder(self, index: int) -> Path:
        """What `fedflower site` takes as `--device`."""
        return self.files / layout.device_folder(self.spec.devices[index])

    def policy_file(self, index: int) -> Path:
        return self.device_folder(index) / layout.POLICY

    def device_state_dir(self, index: int) -> Path:
        device = self.spec.devices[index]
        default = supernode_service(self.spec, device).working_dir / "state"
        return Path(str(device.node_config.get("state-dir", default)))

    def device_process(self, index: int) -> subprocess.Popen:
        return self._processes[self.device_log(index)]

    def trainers(self, index: int) -> list[psutil.Process]:
        """A device's warm trainers. They leave its process tree, but keep its environment."""
        home = supernode_service(self.spec, self.spec.devices[index]).environment["FLWR_HOME"]
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if "warm_trainer" in " ".join(process.cmdline()) and process.environ().get("FLWR_HOME") == home:
                    found.append(process)
        return found

    def start_device(self, index: int, wait: bool = True) -> None:
        spec = replace(self.spec, port=self.links[index].port) if index in self.links else self.spec
        service = supernode_service(spec, spec.devices[index])
        if port := self._plain_ports.get(index):
            options = dropwhile(lambda word: not word.startswith("--superlink"), service.command)
            service = replace(service, command=[str(BIN_DIR / "flower-supernode"), f"--port={port}", *options])
        self._start_service(service, self.device_log(index))
        if wait:
            self.wait_until_online(index)

    def replace_device(self, index: int, name: str) -> None:
        """Start a device that `fleet add` has written, in the place of one that has ended."""
        devices = list(self.spec.devices)
        devices[index] = StoredFleet(self.files).device(name)
        self.spec = replace(self.spec, devices=tuple(devices))
        self.start_device(index)

    def wait_until_online(self, index: int, timeout: float = 120) -> None:
        """Wait for a device's login. A refused device is started again, as systemd would start it."""
        log = self.device_log(index)

        def is_online() -> bool:
            if self.device_process(index).poll() is not None:
                time.sleep(RESTART_SECONDS)
                self.start_device(index, wait=False)
            login = re.search(rb"SuperNode ID: (\d+)\D", log.read_bytes()[self._log_offsets[log] :])
            if login:
                self.node_ids[index] = int(login[1])
            return login is not None

        self._wait_for(is_online, log, timeout)

    def kill_device(self, index: int, sign_out: bool = False) -> None:
        """SIGKILL a device and its trainer.

        The SuperLink takes up to 60 s to miss it, and refuses its login until then. `sign_out` skips that wait, by
        sending the farewell that the device could not.
        """
        kill_tree(self.device_process(index))
        if sign_out:
            self._sign_out(index)

    def _sign_out(self, index: int) -> None:
        # Flower has no public call for this.
        from cryptography.hazmat.primitives.serialization import load_ssh_private_key
        from flwr.proto.fleet_pb2 import DeactivateNodeRequest
        from flwr.supernode.fleet_http_client import FleetHttpClient
        from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

        key_file = self.device_folder(index) / layout.DEVICE_KEY
        key = load_ssh_private_key(key_file.read_bytes(), None)
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        with FleetHttpClient.from_server_address(
            self.spec.public_address, False, self.ca_certificate.read_bytes(), interceptors=[signer]
        ) as client:
            client.DeactivateNode(DeactivateNodeRequest(node_id=self.node_ids[index]))

    def _start_proxy(self) -> None:
        command = nginx_command(self.files / layout.SERVER / layout.PROXY_CONFIG, self.folder / "nginx")
        self._start(command, self.env, self.folder, self.proxy_log)
        self._wait_for_port(self.spec.port, self.proxy_log)

    def _register_devices(self) -> None:
        # An unregistered device is one whose line the operator deleted from the script.
        script = self.files / layout.OPERATOR / layout.REGISTER_SCRIPT
        left_out = tuple(f"register {d.name} " for i, d in enumerate(self.spec.devices) if i not in self._registered)
        script.write_text(
            "".join(line for line in script.read_text().splitlines(True) if not line.startswith(left_out))
        )
        if len(self._registered) > 1:  # the script takes seconds for each
            with connect(stored := StoredFleet(self.files)) as control:
                for name in (self.spec.devices[index].name for index in self._registered):
                    control.register(name, stored.public_key(name))
        elif (result := self.run_register_script()).returncode != 0:
            raise RuntimeError(f"Registration failed:\n{result.stdout}")

    def _run(self, command: Sequence[str], timeout: float, env: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
        with subprocess.Popen(
            command,
            env={**self.env, **env},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                output, _ = process.communicate(timeout=timeout)
            finally:
                kill_tree(process)
        return subprocess.CompletedProcess(command, process.returncode, output)

    def _start_service(self, service: Service, log: Path) -> None:
        Path(service.working_dir).mkdir(parents=True, exist_ok=True)
        (umask,) = read_setting(render_unit(service, self.spec.user), "UMask") or ["022"]
        env = self.env | service.environment | self._overrides
        self._start(service.command, env, Path(service.working_dir), log, int(umask, 8))

    def _start(self, command: Sequence[str], env: Mapping[str, str], folder: Path, log: Path, umask: int = -1) -> None:
        if log in self._processes and self._processes[log].poll() is None:
            raise RuntimeError(f"{log.stem} is already running.")
        with log.open("ab") as output:
            self._log_offsets[log] = output.tell()
            self._processes[log] = subprocess.Popen(
                command,
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                umask=umask,
            )

    def _wait_for_port(self, port: int, log: Path) -> None:
        def is_ready() -> bool:
            if self._processes[log].poll() is not None:
                raise RuntimeError(f"{log.stem} exited:\n{_tail(log)}")
            return _is_listening(port)

        self._wait_for(is_ready, log, timeout=120)

    @staticmethod
    def _wait_for(is_ready: Callable[[], bool], log: Path, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not is_ready():
            if time.monotonic() > deadline:
                raise TimeoutError(f"{log.stem} was not ready after {timeout} s:\n{_tail(log)}")
            time.sleep(0.1)


def _tail(log: Path) -> str:
    return log.read_text(errors="replace")[-4000:]
