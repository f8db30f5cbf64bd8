"""The commands that install a fleet's files, for the operator to read and run."""

import shlex
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path, PurePosixPath

from fedflower.fleet import layout
from fedflower.fleet.operator_files import CONNECTION
from fedflower.fleet.services import Service, superlink_service, supernode_service
from fedflower.fleet.spec import Device, FleetSpec


def render_steps(fleet: FleetSpec, folder: Path) -> str:
    first = fleet.devices[0]
    proxy_config = fleet.install_dir / layout.SERVER / layout.PROXY_CONFIG
    operator = folder / layout.OPERATOR
    steps = {
        f"On every machine, install fedflower so that its programs are in {fleet.bin_dir}. Then, as root:": [
            shlex.join(["useradd", "--system", "--create-home", "--home-dir", str(fleet.state_dir), fleet.user]),
        ],
        f"Copy {layout.SERVER}/ to the server. Beside it, as root:": [
            *_install(fleet, layout.SERVER, superlink_service(fleet)),
            shlex.join(["cp", str(proxy_config), "/etc/nginx/conf.d/fedflower.conf"]),
            "nginx -t && systemctl reload nginx",
        ],
        f"Register the devices, on the server or through the tunnel that {layout.FLOWER_CONFIG} names:": [
            shlex.quote(str(operator / layout.REGISTER_SCRIPT)),
        ],
        f"Copy each folder of {layout.DEVICES}/ to its device. Beside it, as root (here for {first.name}):": [
            *_install(fleet, layout.device_folder(first), supernode_service(fleet, first)),
        ],
        "See the devices, and train:": [
            shlex.join(["fedflower", "fleet", "status", str(folder)]),
            f"export FLWR_HOME={shlex.quote(str(operator))}",
            f"fedflower run --superlink {CONNECTION} --set num-clients={len(fleet.devices)}",
        ],
    }
    return _numbered(steps)


def render_device_steps(fleet: FleetSpec, folder: Path, devices: Sequence[Device]) -> str:
    return _numbered(
        {
            f"Copy {folder / layout.device_folder(device)} to its device. Beside it, as root:": _install(
                fleet, layout.device_folder(device), supernode_service(fleet, device)
            )
            for device in devices
        }
    )


def render_renewal_steps(fleet: FleetSpec, old_expiry: datetime) -> str:
    def again(part: PurePosixPath, service: Service) -> list[str]:
        return [*_install(fleet, part, service)[1:-1], f"systemctl daemon-reload && systemctl restart {service.name}"]

    steps = {
        f"Between runs, install this fedflower on the server, and copy {layout.SERVER}/ there. Beside it, as root:": [
            *again(layout.SERVER, superlink_service(fleet)),
            "systemctl reload nginx",
        ]
    }
    for first in fleet.devices[:1]:
        title = (
            f"Install this fedflower on each device, and copy its folder of {layout.DEVICES}/ there. Until then it "
            f"goes on as it is, with a {layout.CA_CERTIFICATE} that is good until {old_expiry:%Y-%m-%d}. Beside the "
            f"folder, as root (here for {first.name}):"
        )
        steps[title] = again(layout.device_folder(first), supernode_service(fleet, first))
    return _numbered(steps)


def _numbered(steps: dict[str, list[str]]) -> str:
    return "\n\n".join(
        "\n     ".join([f"{number}. {title}", *commands]) for number, (title, commands) in enumerate(steps.items(), 1)
    )


def _install(fleet: FleetSpec, part: PurePosixPath, service: Service) -> list[str]:
    target = fleet.install_dir / part
    commands = [
        ["mkdir", "-p", str(target.parent)],
        ["cp", "-r", part.name, f"{target.parent}/"],
        *[["cp", "-n", str(target / layout.POLICY_EXAMPLE), str(target / layout.POLICY)]] * (part != layout.SERVER),
        ["chown", "-R", fleet.user, str(target)],
        ["cp", str(target / f"{service.name}.service"), "/etc/systemd/system/"],
        ["systemctl", "enable", "--now", f"{service.name}.service"],
    ]
    return [shlex.join(command) for command in commands]
