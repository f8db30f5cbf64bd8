"""The command lines and environments of the SuperLink and of each SuperNode."""

import json
from dataclasses import dataclass
from pathlib import PurePosixPath

from fedflower.fleet import layout
from fedflower.fleet.spec import LOOPBACK, Device, FleetSpec

NO_TELEMETRY = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
SUPERLINK_NAME = "fedflower-superlink"


@dataclass(frozen=True)
class Service:
    """A long-running process, described apart from what starts it."""

    name: str
    description: str
    command: list[str]
    environment: dict[str, str]
    working_dir: PurePosixPath
    may_use_gpu: bool = False


def superlink_service(fleet: FleetSpec) -> Service:
    files, state = fleet.install_dir / layout.SERVER, fleet.state_dir / layout.SERVER
    command = [
        *superlink_program(fleet),
        # Only the proxy faces the network.
        f"--host={LOOPBACK}",
        f"--port={fleet.superlink_port}",
        f"--ssl-ca-certfile={files / layout.CA_CERTIFICATE}",
        f"--ssl-certfile={files / layout.SERVER_CERTIFICATE}",
        f"--ssl-keyfile={files / layout.SERVER_KEY}",
        "--enable-supernode-auth",
        # Without a database, a restart forgets every registered device.
        f"--database={state / 'state.db'}",
        "--disable-runtime-dependency-installation",
    ]
    return Service(SUPERLINK_NAME, "fedflower SuperLink", command, _environment(fleet, state), state)


def superlink_program(fleet: FleetSpec) -> list[str]:
    """Flower's own options follow these words."""
    operator_hash = fleet.install_dir / layout.SERVER / layout.OPERATOR_HASH
    return [str(fleet.bin_dir / "fedflower"), "fleet", "serve", f"--operator={operator_hash}"]


def supernode_service(fleet: FleetSpec, device: Device) -> Service:
    files, state = fleet.install_dir / layout.device_folder(device), fleet.state_dir / layout.device_folder(device)
    defaults = {"partition-id": device.partition_id, "device-name": device.name, "state-dir": str(state / "state")}
    node_config = {**defaults, **device.node_config}
    command = [
        *(str(fleet.bin_dir / "fedflower"), "site", "serve"),
        f"--policy={files / layout.POLICY}",
        f"--superlink={fleet.public_address}",
        f"--root-certificates={files / layout.CA_CERTIFICATE}",
        f"--auth-supernode-private-key={files / layout.DEVICE_KEY}",
        "--node-config",
        " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in node_config.items()),
    ]
    name, description = supernode_name(device.name), f"fedflower device {device.name}"
    return Service(name, description, command, _environment(fleet, state), state, may_use_gpu=True)


def supernode_name(device_name: str) -> str:
    return f"fedflower-supernode-{device_name}"


def _environment(fleet: FleetSpec, state: PurePosixPath) -> dict[str, str]:
    return {
        # Flower starts its helper programs by name.
        "PATH": f"{fleet.bin_dir}:/usr/local/bin:/usr/bin:/bin",
        "FLWR_HOME": str(state / "flwr"),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "PYTHONUNBUFFERED": "1",
        **NO_TELEMETRY,
    }
