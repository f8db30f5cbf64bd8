"""A device as its staff find it: its installed folder, and what its service has stored. Nothing here writes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from flwr.app import UserConfig

from fedflower.base.errors import InputError, did_you_mean
from fedflower.client.state import state_folder
from fedflower.fleet import layout
from fedflower.fleet.services import supernode_name
from fedflower.fleet.spec import INSTALL_DIR
from fedflower.fleet.stored import StoredFleet, node_config_in, options_of
from fedflower.fleet.systemd import read_setting
from fedflower.site.log import START, Entry, SiteLog

DEVICES = Path(INSTALL_DIR / layout.DEVICES)
_UNITS = f"{supernode_name('*')}.service"


@dataclass(frozen=True)
class InstalledDevice:
    policy_file: Path
    unit_config: UserConfig

    @classmethod
    def find(cls, given: str | None) -> Self:
        """By its folder or its name. A machine with one device needs neither."""
        names = sorted(unit.parent.name for unit in DEVICES.glob(f"*/{_UNITS}"))
        if given is None and len(names) != 1:
            found = f"the devices {', '.join(names)}" if names else "no device"
            raise InputError(f"{DEVICES} has {found}. Give a device's name or folder with --device.")
        folder = DEVICES / (given or names[0]) if given in (None, *names) else Path(str(given)).expanduser()
        if not (unit := next(folder.glob(_UNITS), None)):
            raise InputError(f"{folder} is not a device's folder: it has no {_UNITS}.{did_you_mean(str(given), names)}")
        with StoredFleet(folder).reading(Path(unit.name)) as text:
            policy_file, node_config = options_of(read_setting(text, "ExecStart")).get("--policy"), node_config_in(text)
        if not policy_file:
            raise InputError(
                f"{unit} starts plain flower-supernode, which has no policy and keeps no log. Ask the fleet's operator "
                "for the unit that `fedflower fleet renew` writes."
            )
        return cls(Path(policy_file), node_config)

    @property
    def state(self) -> Path:
        return state_folder(self.unit_config)

    @property
    def log(self) -> SiteLog:
        return SiteLog(self.state)

    @cached_property
    def last_start(self) -> Entry | None:
        starts = [entry for entry in self.log.entries() if entry["event"] == START]
        return starts[-1] if starts else None

    @property
    def node_config(self) -> UserConfig:
        """As the service got it, since the unit that systemd reads may have been edited."""
        return self.last_start["node_config"] if self.last_start else self.unit_config
