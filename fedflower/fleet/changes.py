"""Add devices to a fleet, remove them, and renew its certificates."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from fedflower.base.errors import InputError, did_you_mean
from fedflower.base.limits import check_size
from fedflower.fleet import layout
from fedflower.fleet.control import Control
from fedflower.fleet.folder import EXECUTABLE, PRIVATE, File, device_files, launcher_file, replace_files
from fedflower.fleet.keys import KeyPair, renew_certificates
from fedflower.fleet.operator_files import register_call
from fedflower.fleet.services import SUPERLINK_NAME, supernode_service
from fedflower.fleet.spec import MAX_DEVICES, Device, FleetSpec, make_device
from fedflower.fleet.stored import StoredFleet
from fedflower.fleet.systemd import read_setting, render_variable, with_private_state

_SCRIPT = layout.OPERATOR / layout.REGISTER_SCRIPT


def add_devices(fleet: StoredFleet, names: Sequence[str], dataset: str | None = None) -> list[Device]:
    """Write the new devices' files. Each takes the lowest free partition id, and the others' dataset unless given."""
    with _locked(fleet):
        present = [fleet.device(name) for name in fleet.names()]
        if len(present) + len(names) > MAX_DEVICES:
            raise InputError(f"A fleet has at most {MAX_DEVICES} devices.")
        if dataset is None:
            dataset = _common_dataset(present)
        taken = {device.partition_id for device in present}
        free = (number for number in count() if number not in taken)
        added = [make_device(name, number, dataset or None) for name, number in zip(names, free, strict=False)]
        spec = replace(fleet.spec(), devices=(*present, *added))  # which refuses a name that is taken
        folders = [fleet.folder / layout.device_folder(device) for device in added]
        if leftover := next((folder for folder in folders if folder.exists()), None):
            raise InputError(f"{leftover} exists, and may hold a key. Move it away, or choose another name.")

        files = [file for device in added for file in device_files(spec, device, fleet.ca_certificate())]
        script = "\n".join([*fleet.text(_SCRIPT).splitlines(), *map(register_call, added), ""])
        try:
            replace_files(fleet.folder, [*files, File(_SCRIPT, script, EXECUTABLE)])
        except BaseException:
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)
            raise
    return added


def remove_devices(fleet: StoredFleet, control: Control, names: Sequence[str]) -> list[str]:
    """Unregister each device's key, then delete its files. A key that the folder lacks goes by name or node id."""
    with _locked(fleet):
        nodes, stored = control.nodes(), {name.casefold(): name for name in fleet.names()}
        doomed: dict[str, set[int]] = {}
        for typed in names:
            name = stored.get(typed.casefold(), typed)
            key = fleet.public_key(name) if typed.casefold() in stored else None
            matches = (
                node for node in nodes if node.public_key == key or name in (node.name or None, str(node.node_id))
            )
            doomed[name] = {node.node_id for node in matches}
            if key is None and not doomed[name]:
                known = [*stored.values(), *(node.name for node in nodes)]
                raise InputError(f"The fleet has no device {typed!r}.{did_you_mean(typed, known)} Nothing was removed.")
        for node_id in set().union(*doomed.values()):
            control.unregister(node_id)
        for name in doomed.keys() & stored.values():
            _delete_files(fleet, name)
    return list(doomed)


def renew(fleet: StoredFleet, ca_key: Path | None = None) -> None:
    """New certificates from the same authority. The devices keep their keys. Older units are brought up to date."""
    with _locked(fleet):
        spec, key_file = fleet.spec(), ca_key or fleet.folder / layout.AUTHORITY / layout.CA_KEY
        if not key_file.is_file():
            raise InputError(f"Renewal needs the authority's key, and {key_file} is not there. Give it with --ca-key.")
        check_size(key_file, 1, "a key")
        old_certificate = fleet.ca_certificate()
        try:
            authority, server = renew_certificates(spec.host, KeyPair(key_file.read_text("ascii"), old_certificate))
        except (ValueError, TypeError) as error:
            raise InputError(f"{key_file} is not this fleet's {layout.CA_KEY}: {error}") from None
        parts = [layout.AUTHORITY, layout.SERVER, layout.OPERATOR, *map(layout.device_folder, spec.devices)]
        files = [File(part / layout.CA_CERTIFICATE, authority.public) for part in parts]
        files.append(File(layout.SERVER / layout.SERVER_KEY, server.private, PRIVATE))
        files.append(File(layout.SERVER / layout.SERVER_CERTIFICATE, server.public))
        unit = layout.SERVER / f"{SUPERLINK_NAME}.service"
        files.append(File(unit, with_private_state(fleet.text(unit))))
        for device in spec.devices:
            files += [launcher_file(device), _unit_with_launcher(fleet, spec, device)]
        replace_files(fleet.folder, files)


def _common_dataset(devices: Sequence[Device]) -> str:
    datasets = {str(device.node_config.get("dataset", "")) for device in devices}
    if len(datasets) > 1:
        raise InputError("The devices differ in their dataset. Give --dataset PATH, or --dataset '' for none.")
    return datasets.pop() if datasets else ""


def _delete_files(fleet: StoredFleet, name: str) -> None:
    kept = (line for line in fleet.text(_SCRIPT).splitlines(keepends=True) if not line.startswith(f"register {name} "))
    replace_files(fleet.folder, [File(_SCRIPT, "".join(kept), EXECUTABLE)])
    own = fleet.folder / layout.DEVICES / name
    for file in (layout.CA_CERTIFICATE, layout.DEVICE_KEY, layout.LAUNCHER, fleet.unit_file(name).name):
        (own / file).unlink(missing_ok=True)
    for folder in (own / layout.LAUNCHER.parent, own):
        with suppress(OSError):  # it stays where it holds files of the operator's
            folder.rmdir()
    (fleet.folder / layout.OPERATOR / layout.PUBLIC_KEYS / f"{name}.pub").unlink()


def _unit_with_launcher(fleet: StoredFleet, spec: FleetSpec, device: Device) -> File:
    """Changes only a PATH that is as the first release wrote it, and so keeps the operator's edits."""
    unit, path = fleet.text(fleet.unit_file(device.name)), supernode_service(spec, device).environment["PATH"]
    if f"PATH={path}" not in read_setting(unit, "Environment"):
        unit = unit.replace(
            render_variable("PATH", path.partition(":")[2]) + "\n", render_variable("PATH", path) + "\n"
        )
    return File(fleet.unit_file(device.name), with_private_state(unit))


@contextmanager
def _locked(fleet: StoredFleet) -> Iterator[None]:
    """Two commands at once could give two devices one partition id."""
    descriptor = os.open(fleet.folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
