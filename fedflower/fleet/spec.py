"""What a fleet consists of. Every text that reaches a generated file is checked here, once."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from fedflower.base.errors import InputError

LOOPBACK = "127.0.0.1"
MAX_DEVICES = 10_000
INSTALL_DIR = PurePosixPath("/etc/fedflower")
SYSTEMD_STATE_ROOT = PurePosixPath("/var/lib")

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_USER = re.compile(r"[a-z_][a-z0-9_-]{0,30}")
_DNS_LABEL = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")
# nginx cannot escape `$`, and neither Flower's --node-config nor a systemd program path can escape the others.
_UNQUOTABLE = "\"'\\$"

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True)
class Device:
    """One SuperNode. `node_config` adds to or replaces the default keys."""

    name: str
    partition_id: int
    node_config: Mapping[str, str | int | float | bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise InputError(
                f"{self.name!r} cannot name a device. Use up to 63 ASCII letters, digits, '.', '_' and '-', "
                "starting with a letter or a digit."
            )
        for key, value in self.node_config.items():
            if not _NAME.fullmatch(key):
                raise InputError(f"{key!r} cannot be a node-config key. Use letters, digits and '-'.")
            _check_quotable(f"The {key}", str(value))


@dataclass(frozen=True)
class FleetSpec:
    """A server and its devices. The paths are those on the target machines, not on the one that writes the files."""

    host: str
    devices: tuple[Device, ...]
    port: int = 443
    superlink_port: int = 8000
    listen: str | None = None
    user: str = "fedflower"
    bin_dir: PurePosixPath = field(default=PurePosixPath("/opt/fedflower/bin"))
    install_dir: PurePosixPath = INSTALL_DIR
    state_dir: PurePosixPath = SYSTEMD_STATE_ROOT / "fedflower"

    def __post_init__(self) -> None:
        _check_host(self.host)
        _check_unique_names(self.devices)
        _check_port("--port", self.port)
        _check_port("--superlink-port", self.superlink_port)
        if self.port == self.superlink_port:
            raise InputError(f"--port and --superlink-port are both {self.port}. Give the proxy a port of its own.")
        if self.listen is not None and parse_ip(self.listen) is None:
            raise InputError(f"--listen {self.listen!r} is not an IP address. Give one such as 10.0.0.5 or ::.")
        if not _USER.fullmatch(self.user):
            raise InputError(f"--user {self.user!r} is not an account name. Use a-z, digits, '_' and '-'.")
        _check_path("--bin-dir", self.bin_dir)
        _check_path("--install-dir", self.install_dir)
        _check_path("The state folder", self.state_dir)
        if ":" in str(self.bin_dir):
            raise InputError(f"--bin-dir {str(self.bin_dir)!r} goes on PATH, so it cannot hold ':'.")

    @property
    def public_address(self) -> str:
        """The proxy's address, to which devices connect."""
        return _join_address(self.host, self.port)

    @property
    def listen_address(self) -> str:
        everywhere = "::" if ":" in self.host else "0.0.0.0"
        return _join_address(self.listen or everywhere, self.port)

    @property
    def superlink_address(self) -> str:
        return _join_address(LOOPBACK, self.superlink_port)


def make_devices(count: int | None, names: Sequence[str] | None, dataset: str | None = None) -> tuple[Device, ...]:
    """Devices from a count or from names. Their order is their place in the graph."""
    if (count is None) == (names is None):
        raise InputError("Give either --devices N or --names a,b,c.")
    total = len(names) if names is not None else count or 0
    if not 1 <= total <= MAX_DEVICES:
        raise InputError(f"A fleet has 1 to {MAX_DEVICES} devices, not {total}.")
    names = names or [f"device-{index}" for index in range(total)]
    return tuple(make_device(name, index, dataset) for index, name in enumerate(names))


def make_device(name: str, partition_id: int, dataset: str | None) -> Device:
    if dataset is not None:
        _check_path("--dataset", PurePosixPath(dataset))
    return Device(name, partition_id, {} if dataset is None else {"dataset": dataset})


def parse_ip(text: str) -> IPAddress | None:
    """The address that `text` spells, or None. An IPv6 zone is free text, and no certificate can list one."""
    try:
        return None if "%" in text else ipaddress.ip_address(text)
    except ValueError:
        return None


def _join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _check_host(host: str) -> None:
    if address := parse_ip(host):
        if address.is_unspecified:
            raise InputError(f"Devices cannot connect to --host {host}. Give the server's own name or address.")
        return
    labels = host.split(".")
    if len(host) > 253 or labels[-1].isdigit() or not all(_DNS_LABEL.fullmatch(label) for label in labels):
        raise InputError(
            f"--host {host!r} is neither a DNS name nor an IP address. "
            "Give one such as fleet.example.org or 10.0.0.5, with no scheme or port."
        )


def _check_unique_names(devices: Sequence[Device]) -> None:
    seen = set()
    for device in devices:
        # Names become folders, and some file systems ignore case.
        if device.name.lower() in seen:
            raise InputError(f"Two devices are named {device.name!r}, ignoring case. Give each its own name.")
        seen.add(device.name.lower())


def _check_port(label: str, port: int) -> None:
    if not 1 <= port <= 65535:
        raise InputError(f"{label} must be from 1 to 65535, not {port}.")


def _check_path(label: str, path: PurePosixPath) -> None:
    if not path.is_absolute() or ".." in path.parts:
        raise InputError(f"{label} {str(path)!r} must be an absolute path on the target machine, without '..'.")
    _check_quotable(label, str(path))


def _check_quotable(label: str, text: str) -> None:
    for character in text:
        if character in _UNQUOTABLE or not character.isprintable():
            raise InputError(f"{label} {text!r} holds {character!r}, which a service file cannot carry. Rename it.")
