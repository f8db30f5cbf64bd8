"""The files in which a device keeps its keys. A simulation makes a whole fleet's, to measure what they cost."""

import hashlib
import os
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from filelock import FileLock
from pydantic import ValidationError

from fedflower.base import owner_only
from fedflower.base.errors import InputError, ProtocolError
from fedflower.base.text import decode_text
from fedflower.blind.identity import Identity, PeerRoster, point_of
from fedflower.blind.statements import Wire
from fedflower.runs.atomic import write_bytes

ROSTER_VARIABLE = "FEDFLOWER_ROSTER"
"""It names the roster's file for a server."""
KEYS_FOLDER = "peer-keys"


class SimulatedFleet(Wire):
    authority: bytes
    roster: PeerRoster
    identities: list[Identity]

    @classmethod
    def kept_in(cls, file: Path, clients: int = 0) -> "SimulatedFleet":
        """With `clients`, one is made where there is none."""
        if clients and not file.exists():
            authority, *devices = (ec.generate_private_key(ec.SECP384R1()) for _ in range(clients + 1))
            names = {str(client): point_of(key.public_key()) for client, key in enumerate(devices)}
            roster, identities = PeerRoster.signed(names, authority), list(map(Identity.make, devices))
            fleet = cls(authority=point_of(authority.public_key()), roster=roster, identities=identities)
            write_bytes(file, fleet.model_dump_json().encode())
        return cls.model_validate_json(file.read_bytes())


def own_identity(state: Path, device_key: Path) -> Identity:
    """It is made on first use. Devices on one machine may share a state folder."""
    key = load_ssh_private_key(device_key.read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    file = _private_file(state, "identity", point_of(key.public_key()))
    with FileLock(file.with_suffix(".lock"), mode=0o600):
        if not file.exists():
            write_bytes(file, Identity.make(key).model_dump_json().encode())
            owner_only.close(file)
    try:
        return Identity.model_validate_json(file.read_bytes())
    except ValidationError:  # its text would quote the keys
        raise InputError(f"{file} is damaged. Delete it, and the device makes new keys for later runs.") from None


def trusted_roster(text: str, state: Path, certificate: Path) -> PeerRoster:
    """A device that was removed stays out, since no older roster counts than the newest that was seen here."""
    public = x509.load_pem_x509_certificate(certificate.read_bytes()).public_key()
    assert isinstance(public, ec.EllipticCurvePublicKey)
    (roster := read_roster(text)).check(point_of(public))
    file = _private_file(state, "roster-version", point_of(public))
    with FileLock(file.with_suffix(".lock"), mode=0o600):
        if roster.version < (seen := int(file.read_bytes()) if file.exists() else 0):
            raise ProtocolError("the server's roster is older than one that this device has seen")
        if roster.version > seen:
            write_bytes(file, str(roster.version).encode())
    return roster


def servers_roster() -> str:
    """It is empty where the server has none."""
    file = Path(os.environ.get(ROSTER_VARIABLE, ""))
    return decode_text(file.read_bytes()) if file.is_file() else ""


def read_roster(text: str) -> PeerRoster:
    try:
        return PeerRoster.model_validate_json(text)
    except ValidationError:
        raise ProtocolError("the roster is damaged. `fedflower fleet renew` writes it again") from None


def _private_file(state: Path, kind: str, key: bytes) -> Path:
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    owner_only.make_folder(state / KEYS_FOLDER)
    return state / KEYS_FOLDER / f"{kind}-{hashlib.sha256(key).hexdigest()[:16]}.json"
