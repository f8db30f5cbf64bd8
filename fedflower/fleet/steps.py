"""The commands that install a fleet's files, for the operator to read and run."""

import shlex
from pathlib import Path, PurePosixPath

from fedflower.fleet import layout
from fedflower.fleet.operator_files import CONNECTION
from fedflower.fleet.services import Service, superlink_service, supernode_service
from fedflower.fleet.spec import FleetSpec


def render_steps(fleet: FleetSpec, folder: Path) -> str:
    first = fleet.devices[0]
    proxy_config = fleet.install_dir / layout.SERVER / layout.PROXY_CONFIG
    operator = folder / layout.OPERATOR
    steps = {
        f"On every machine, install fedflower so that Flower's programs are in {fleet.bin_dir}. Then, as root:": [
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
            f"export FLWR_HOME={shlex.quote(str(operator))}",
            f"flwr supernode list {CONNECTION}",
            f"fedflower run --superlink {CONNECTION} --set num-clients={len(fleet.devices)}",
        ],
    }
    return "\n\n".join(
        "\n     ".join([f"{number}. {title}", *commands]) for number, (title, commands) in enumerate(steps.items(), 1)
    )


def _install(fleet: FleetSpec, part: PurePosixPath, service: Service) -> list[str]:
    target = fleet.install_dir / part
    commands = [
        ["mkdir", "-p", str(target.parent)],
        ["cp", "-r", part.name, f"{target.parent}/"],
        ["chown", "-R", fleet.user, str(target)],
        ["cp", str(target / f"{service.name}.service"), "/etc/systemd/system/"],
        ["systemctl", "enable", "--now", f"{service.name}.service"],
    ]
    return [shlex.join(command) for command in commands]
