"""Writes a fleet's folder: all of it or nothing, and never over another."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fedflower.base.errors import InputError
from fedflower.fleet import layout, policy
from fedflower.fleet.credential import hash_of, make_token, render_credentials
from fedflower.fleet.keys import make_certificates, make_device_key, sign_roster
from fedflower.fleet.operator_files import render_connection, render_register_script
from fedflower.fleet.proxy import render_proxy_config
from fedflower.fleet.services import superlink_service, supernode_service
from fedflower.fleet.spec import Device, FleetSpec
from fedflower.fleet.systemd import render_unit

PRIVATE, PUBLIC, EXECUTABLE = 0o600, 0o644, 0o755


class File(NamedTuple):
    path: PurePosixPath
    text: str
    mode: int = PUBLIC


def write_fleet(fleet: FleetSpec, folder: Path) -> Path:
    """Make new keys, write every file into a new or empty `folder`, and return its absolute path."""
    folder = folder.resolve()
    if not str(folder).isprintable():
        raise InputError(f"The folder's path {str(folder)!r} holds an unprintable character. Choose another.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} exists and is not an empty folder. New keys would lock out a fleet's devices, "
            "so nothing is overwritten. Choose a new folder."
        )
    files = list(_fleet_files(fleet, folder))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    created = []
    try:
        # An exclusive mkdir claims each part, so of two commands at once, the loser removes nothing of the winner's.
        for part in (layout.AUTHORITY, layout.SERVER, layout.OPERATOR, layout.DEVICES):
            (folder / part).mkdir()
            created.append(folder / part)
        for file in files:
            _create(folder / file.path, file.text, file.mode)
    except BaseException:
        for path in created:
            shutil.rmtree(path, ignore_errors=True)
        if created:
            (folder / ".gitignore").unlink(missing_ok=True)
        raise
    return folder


def _fleet_files(fleet: FleetSpec, folder: Path) -> Iterator[File]:
    authority, server = make_certificates(fleet.host)
    yield File(PurePosixPath(".gitignore"), "# Private keys: keep this folder out of version control.\n*\n")
    yield File(layout.AUTHORITY / layout.CA_KEY, authority.private, PRIVATE)
    for part in (layout.AUTHORITY, layout.SERVER, layout.OPERATOR):
        yield File(part / layout.CA_CERTIFICATE, authority.public)

    superlink = superlink_service(fleet)
    yield File(layout.SERVER / layout.SERVER_KEY, server.private, PRIVATE)
    yield File(layout.SERVER / layout.SERVER_CERTIFICATE, server.public)
    yield File(layout.SERVER / f"{superlink.name}.service", render_unit(superlink, fleet.user))
    yield File(layout.SERVER / layout.PROXY_CONFIG, render_proxy_config(fleet))

    connection = render_connection(fleet, folder / layout.OPERATOR / layout.CA_CERTIFICATE)
    yield File(layout.OPERATOR / layout.FLOWER_CONFIG, connection)
    yield File(layout.OPERATOR / layout.REGISTER_SCRIPT, render_register_script(fleet), EXECUTABLE)
    yield from credential_files(fleet.superlink_address, make_token())

    files = [file for device in fleet.devices for file in device_files(fleet, device, authority.public)]
    yield from files
    yield File(layout.SERVER / layout.ROSTER, sign_roster(authority, public_keys_in(files)))


def public_keys_in(files: Iterable[File]) -> dict[str, str]:
    return {file.path.stem: file.text for file in files if file.path.parent == layout.OPERATOR / layout.PUBLIC_KEYS}


def device_files(fleet: FleetSpec, device: Device, ca_certificate: str) -> Iterator[File]:
    """A device's files, with a new key."""
    key, supernode, own = make_device_key(), supernode_service(fleet, device), layout.device_folder(device)
    yield File(own / layout.CA_CERTIFICATE, ca_certificate)
    yield File(own / layout.DEVICE_KEY, key.private, PRIVATE)
    yield File(own / f"{supernode.name}.service", render_unit(supernode, fleet.user))
    yield File(own / layout.POLICY_EXAMPLE, policy.EXAMPLE)
    yield File(layout.OPERATOR / layout.public_key_file(device), key.public)


def credential_files(address: str, token: str) -> Iterator[File]:
    yield File(layout.OPERATOR / layout.CREDENTIALS, render_credentials(address, token), PRIVATE)
    yield File(layout.SERVER / layout.OPERATOR_HASH, hash_of(token.encode()) + "\n")


def replace_files(folder: Path, files: Iterable[File]) -> None:
    """All are written before any replaces its forerunner, so a full disk parts no key from its certificate."""
    drafts: dict[Path, Path] = {}
    try:
        for file in files:
            target = folder / file.path
            drafts[target] = draft = target.with_name(f".{target.name}.new")
            draft.unlink(missing_ok=True)
            _create(draft, file.text, file.mode)
        for target, draft in drafts.items():
            draft.replace(target)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _create(path: Path, text: str, mode: int) -> None:
    path.parent.mkdir(exist_ok=True)
    # The mode is set at creation: a chmod afterwards would leave a moment in which others can open a key.
    with open(path, "x", encoding="utf-8", newline="\n", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(text)
