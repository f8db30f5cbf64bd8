"""Add devices to a fleet, remove them, and renew its certificates."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePosixPath

from fedflower.base.errors import InputError, did_you_mean
from fedflower.base.limits import check_size
from fedflower.blind.keyring import read_roster
from fedflower.fleet import layout, policy
from fedflower.fleet.control import Control
from fedflower.fleet.credential import make_token
from fedflower.fleet.folder import EXECUTABLE, PRIVATE, File, credential_files, device_files, replace_files
from fedflower.fleet.keys import KeyPair, renew_certificates, sign_roster, signing_key
from fedflower.fleet.operator_files import register_call
from fedflower.fleet.services import SUPERLINK_NAME, superlink_program, supernode_service
from fedflower.fleet.spec import MAX_DEVICES, Device, FleetSpec, make_device
from fedflower.fleet.stored import StoredFleet, options_of
from fedflower.fleet.systemd import read_setting, render_variable, with_command, with_private_state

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
    """New certificates from the same authority, and older units brought up to date. Only the server's key changes."""
    with _locked(fleet):
        spec, signer = fleet.spec(), find_authority(fleet, ca_key)
        if signer is None:
            key_file = fleet.folder / layout.AUTHORITY / layout.CA_KEY
            raise InputError(f"Renewal needs the authority's key, and {key_file} is not there. Give it with --ca-key.")
        authority, server = renew_certificates(spec.host, signer)
        parts = [layout.AUTHORITY, layout.SERVER, layout.OPERATOR, *map(layout.device_folder, spec.devices)]
        files = [File(part / layout.CA_CERTIFICATE, authority.public) for part in parts]
        files.append(File(layout.SERVER / layout.SERVER_KEY, server.private, PRIVATE))
        files.append(File(layout.SERVER / layout.SERVER_CERTIFICATE, server.public))
        files += [
            _guarded_superlink(fleet, spec),
            _roster(fleet, signer),
            *credential_files(fleet.superlink_address(), fleet.token() or make_token()),
        ]
        for device in spec.devices:
            example = File(layout.device_folder(device) / layout.POLICY_EXAMPLE, policy.EXAMPLE)
            files += [example, _guarded_device(fleet, spec, device)]
        replace_files(fleet.folder, files)
        for device in spec.devices:
            _delete_launcher(fleet.folder / layout.device_folder(device))


def find_authority(fleet: StoredFleet, ca_key: Path | None) -> KeyPair | None:
    """There is none where the key is kept elsewhere, and was not given."""
    key_file = ca_key or fleet.folder / layout.AUTHORITY / layout.CA_KEY
    if not key_file.is_file():
        if ca_key:
            raise InputError(f"The authority's key {ca_key} is not there. Give it with --ca-key.")
        return None
    check_size(key_file, 1, "a key")
    certificate = fleet.ca_certificate()
    try:
        signing_key(authority := KeyPair(key_file.read_text("ascii"), certificate))
    except (ValueError, TypeError) as error:
        raise InputError(f"{key_file} is not this fleet's {layout.CA_KEY}: {error}") from None
    return authority


def update_roster(fleet: StoredFleet, authority: KeyPair) -> None:
    with _locked(fleet):
        replace_files(fleet.folder, [_roster(fleet, authority)])


def _roster(fleet: StoredFleet, authority: KeyPair) -> File:
    path, version = layout.SERVER / layout.ROSTER, 0
    with suppress(InputError):  # a folder of an earlier release has none
        version = read_roster(fleet.text(path)).version
    for name in fleet.names():
        fleet.public_key(name)  # which names a damaged file
    keys = {name: fleet.text(layout.OPERATOR / layout.PUBLIC_KEYS / f"{name}.pub") for name in fleet.names()}
    return File(path, sign_roster(authority, keys, version))


def _common_dataset(devices: Sequence[Device]) -> str:
    datasets = {str(device.node_config.get("dataset", "")) for device in devices}
    if len(datasets) > 1:
        raise InputError("The devices differ in their dataset. Give --dataset PATH, or --dataset '' for none.")
    return datasets.pop() if datasets else ""


def _delete_files(fleet: StoredFleet, name: str) -> None:
    kept = (line for line in fleet.text(_SCRIPT).splitlines(keepends=True) if not line.startswith(f"register {name} "))
    replace_files(fleet.folder, [File(_SCRIPT, "".join(kept), EXECUTABLE)])
    own = fleet.folder / layout.DEVICES / name
    for file in (layout.CA_CERTIFICATE, layout.DEVICE_KEY, layout.POLICY_EXAMPLE, fleet.unit_file(name).name):
        (own / file).unlink(missing_ok=True)
    _delete_launcher(own)
    with suppress(OSError):
        own.rmdir()
    (fleet.folder / layout.OPERATOR / layout.PUBLIC_KEYS / f"{name}.pub").unlink()


def _guarded_superlink(fleet: StoredFleet, spec: FleetSpec) -> File:
    path = layout.SERVER / f"{SUPERLINK_NAME}.service"
    unit = with_private_state(fleet.text(path))
    program, *options = read_setting(unit, "ExecStart")
    is_old = program.endswith("/flower-superlink")
    return File(path, with_command(unit, [*superlink_program(spec), *options]) if is_old else unit)


def _guarded_device(fleet: StoredFleet, spec: FleetSpec, device: Device) -> File:
    """It keeps the operator's edits. The options for Flower's local port go, since there is none any more."""
    path, service = fleet.unit_file(device.name), supernode_service(spec, device)
    unit = with_private_state(fleet.text(path))
    if not (command := read_setting(unit, "ExecStart"))[0].endswith("/flower-supernode"):
        return File(path, unit)
    options, given = options_of(service.command), options_of([*command, ""])
    if unknown := sorted(given.keys() - options.keys() - {"--host", "--port"}):
        raise InputError(
            f"{fleet.folder / path} has {unknown[0]}, which `fedflower site serve` lacks. Take it out, and renew again."
        )
    program = [str(PurePosixPath(command[0]).with_name("fedflower")), *service.command[1:3]]
    words = [f"{option}={given.get(option, value)}" for option, value in options.items()]
    launcher = spec.install_dir / layout.device_folder(device) / layout.OLD_LAUNCHER.parent
    plain_path = service.environment["PATH"]
    unit = unit.replace(render_variable("PATH", f"{launcher}:{plain_path}"), render_variable("PATH", plain_path))
    return File(path, with_command(unit, [*program, *words], may_use_gpu=True))


def _delete_launcher(own: Path) -> None:
    (own / layout.OLD_LAUNCHER).unlink(missing_ok=True)
    with suppress(OSError):  # a folder stays where it holds files of the operator's
        (own / layout.OLD_LAUNCHER.parent).rmdir()


@contextmanager
def _locked(fleet: StoredFleet) -> Iterator[None]:
    """Two commands at once could give two devices one partition id."""
    descriptor = os.open(fleet.folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
