"""The operator's Flower connection, and the script that registers the devices through it."""

import shlex
from pathlib import Path

import tomli_w

from fedflower.fleet import layout
from fedflower.fleet.services import NO_TELEMETRY
from fedflower.fleet.spec import Device, FleetSpec

CONNECTION = "fleet"

_CONNECTION_HEADER = """\
# Set FLWR_HOME to this folder. Flower then also finds credentials.yaml, whose entries name the address below.
# From another machine, open a tunnel first: ssh -N -L {port}:{address} {host}
# Flower needs the certificate's absolute path: correct it if you move this folder.

"""

_REGISTER_SCRIPT = """\
#!/bin/sh
# Registers every device's public key with the running SuperLink. It is safe to run again.
set -eu
cd -- "$(dirname -- "$0")"
export FLWR_HOME="$PWD" {no_telemetry}

register() {{
    if output=$(flwr supernode register "$2" {connection} --name "$1" 2>&1); then
        printf '%s: %s\\n' "$1" "$output"
        return
    fi
    case $output in
        *"already in use"*) printf '%s: already registered\\n' "$1" ;;
        *) printf '%s: not registered\\n%s\\n' "$1" "$output" >&2; exit 1 ;;
    esac
}}

{calls}
"""


def render_connection(fleet: FleetSpec, ca_certificate: Path) -> str:
    header = _CONNECTION_HEADER.format(port=fleet.superlink_port, address=fleet.superlink_address, host=fleet.host)
    connection = {"address": fleet.superlink_address, "root-certificates": str(ca_certificate)}
    return header + tomli_w.dumps({"superlink": {CONNECTION: connection}})


def render_register_script(fleet: FleetSpec) -> str:
    return _REGISTER_SCRIPT.format(
        no_telemetry=" ".join(f"{key}={value}" for key, value in NO_TELEMETRY.items()),
        connection=CONNECTION,
        calls="\n".join(map(register_call, fleet.devices)),
    )


def register_call(device: Device) -> str:
    return shlex.join(["register", device.name, str(layout.public_key_file(device))])
