"""Read a fleet's folder back. Its own files are the record, so an operator's edits to them count."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePath, PurePosixPath

from flwr.app import UserConfig
from flwr.common.config import parse_config_args

from fedflower.base.errors import InputError
from fedflower.fleet import layout
from fedflower.fleet.credential import read_token
from fedflower.fleet.keys import as_flower_stores_it, expiry
from fedflower.fleet.operator_files import CONNECTION
from fedflower.fleet.services import SUPERLINK_NAME, supernode_name
from fedflower.fleet.spec import Device, FleetSpec
from fedflower.fleet.systemd import read_setting


@dataclass(frozen=True)
class StoredFleet:
    """Each method reads only the files that it needs, since an operator may keep the others elsewhere."""

    folder: Path

    @classmethod
    def open(cls, folder: Path) -> "StoredFleet":
        folder = folder.expanduser().resolve()
        if not (folder / layout.OPERATOR / layout.FLOWER_CONFIG).is_file():
            raise InputError(
                f"{folder} is not a fleet's folder: it has no {layout.OPERATOR / layout.FLOWER_CONFIG}. "
                "Give the DIR of `fedflower fleet init`."
            )
        return cls(folder)

    @contextmanager
    def reading(self, path: PurePath) -> Iterator[str]:
        """A file's text. What goes wrong in making sense of it is put down to that file."""
        file = self.folder / path
        try:
            yield file.read_text("utf-8-sig")
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}. Put it back from a copy.") from None
        except (LookupError, ValueError, TypeError) as error:
            raise InputError(f"{file} is not as `fedflower fleet init` wrote it: {error}") from None

    def text(self, path: PurePath) -> str:
        with self.reading(path) as text:
            return text

    def superlink_address(self) -> str:
        with self.reading(layout.OPERATOR / layout.FLOWER_CONFIG) as text:
            return str(tomllib.loads(text)["superlink"][CONNECTION]["address"])

    def ca_certificate(self) -> str:
        with self.reading(layout.OPERATOR / layout.CA_CERTIFICATE) as text:
            expiry(text)  # fails here if it is no certificate
            return text

    def token(self) -> str | None:
        """None in a folder of an earlier release, whose SuperLink asks for none."""
        if not (self.folder / layout.OPERATOR / layout.CREDENTIALS).exists():
            return None
        with self.reading(layout.OPERATOR / layout.CREDENTIALS) as text:
            return read_token(text)

    def names(self) -> list[str]:
        return sorted(file.stem for file in (self.folder / layout.OPERATOR / layout.PUBLIC_KEYS).glob("*.pub"))

    def public_key(self, name: str) -> bytes:
        with self.reading(layout.OPERATOR / layout.PUBLIC_KEYS / f"{name}.pub") as text:
            return as_flower_stores_it(text)

    def unit_file(self, name: str) -> PurePosixPath:
        return layout.DEVICES / name / f"{supernode_name(name)}.service"

    def device(self, name: str) -> Device:
        with self.reading(self.unit_file(name)) as unit:
            node_config = node_config_in(unit)
            return Device(name, int(node_config.pop("partition-id")), node_config)

    def devices_at_hand(self) -> tuple[Device, ...]:
        """Those whose folders are still here, by partition id."""
        devices = (self.device(name) for name in self.names() if (self.folder / self.unit_file(name)).exists())
        return tuple(sorted(devices, key=lambda device: device.partition_id))

    def spec(self) -> FleetSpec:
        with self.reading(layout.SERVER / layout.PROXY_CONFIG) as proxy:
            listen, port = re.findall(r"^\s*listen\s+\[?([^\s\]]+?)\]?:(\d+)\s", proxy, re.MULTILINE)[0]
            host = re.findall(r'^\s*server_name\s+"?([^\s";]+)', proxy, re.MULTILINE)[0]
        with self.reading(layout.SERVER / f"{SUPERLINK_NAME}.service") as unit:
            command, user = read_setting(unit, "ExecStart"), read_setting(unit, "User")[0]
            options = options_of(command)
            superlink_port = int(options["--port"])
            install_dir = PurePosixPath(options["--ssl-certfile"]).parents[1]
            state_dir = PurePosixPath(options["--database"]).parents[1]
        bin_dir = PurePosixPath(command[0]).parent
        devices = self.devices_at_hand()
        return FleetSpec(host, devices, int(port), superlink_port, listen, user, bin_dir, install_dir, state_dir)


def node_config_in(unit: str) -> UserConfig:
    return parse_config_args([options_of(read_setting(unit, "ExecStart"))["--node-config"]])


def options_of(command: list[str]) -> dict[str, str]:
    """Both `--name=value` and `--name value`."""
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return {word: following for word, following in pairwise(words) if word.startswith("--")}
