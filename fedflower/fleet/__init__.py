"""Certificates, keys and service files that take real devices from nothing to a running fleet."""

from fedflower.fleet.folder import write_fleet
from fedflower.fleet.spec import Device, FleetSpec, make_devices

Fleet = FleetSpec  # its name in the first release

__all__ = ["Device", "Fleet", "FleetSpec", "make_devices", "write_fleet"]
