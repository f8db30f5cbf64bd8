"""Certificates, keys and service files that take real devices from nothing to a running fleet."""

from fedflower.fleet.folder import write_fleet
from fedflower.fleet.spec import Device, Fleet, make_devices

__all__ = ["Device", "Fleet", "make_devices", "write_fleet"]
