"""Names of the files in a fleet's folder. A machine's part keeps its relative path when it is installed."""

from pathlib import PurePosixPath

from fedflower.fleet.spec import Device

AUTHORITY = PurePosixPath("ca")
SERVER = PurePosixPath("server")
OPERATOR = PurePosixPath("operator")
DEVICES = PurePosixPath("devices")

CA_CERTIFICATE = "ca.crt"
CA_KEY = "ca.key"
SERVER_CERTIFICATE = "server.crt"
SERVER_KEY = "server.key"
DEVICE_KEY = "device.key"
PROXY_CONFIG = "nginx.conf"
FLOWER_CONFIG = "config.toml"
REGISTER_SCRIPT = "register.sh"
PUBLIC_KEYS = "keys"
CREDENTIALS = "credentials.yaml"  # Flower's name for it
ROSTER = "roster.json"
OPERATOR_HASH = "operator.sha256"
# Only a device has these two, so no copy of the operator's folder can overwrite what its staff have decided.
POLICY, PLUGINS = "policy.toml", "plugins"
POLICY_EXAMPLE = "policy.example.toml"
OLD_LAUNCHER = PurePosixPath("bin", "flwr-clientapp")


def device_folder(device: Device) -> PurePosixPath:
    return DEVICES / device.name


def public_key_file(device: Device) -> PurePosixPath:
    """Relative to the operator's folder."""
    return PurePosixPath(PUBLIC_KEYS, f"{device.name}.pub")
