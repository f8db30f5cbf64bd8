"""Who is who. The fleet's authority signs a roster of the devices' keys, and each of those vouches for two keys that
its device has made itself: one to sign with, and one to decrypt with."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from fedflower.base.errors import ProtocolError
from fedflower.blind.statements import Wire, statement

_CURVE, _ECDSA = ec.SECP384R1(), ec.ECDSA(hashes.SHA384())


def point_of(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)


class PeerRoster(Wire):
    version: int
    """A device refuses a roster that is older than one that it has seen."""
    devices: dict[str, bytes]
    signature: bytes

    @classmethod
    def signed(cls, devices: Mapping[str, bytes], authority: ec.EllipticCurvePrivateKey, after: int = 0) -> Self:
        version = max(after + 1, int(time.time()))
        signature = authority.sign(statement("roster", version, dict(devices)), _ECDSA)
        return cls(version=version, devices=dict(devices), signature=signature)

    def check(self, authority: bytes) -> None:
        if not _is_signed(authority, self.signature, statement("roster", self.version, self.devices)):
            raise ProtocolError("the roster is not signed by this fleet's authority")

    def admit(self, card: "Card") -> None:
        """It raises unless the card is that of a device on this roster."""
        vouched = statement("card", card.signing, card.encryption)
        if card.device not in self.devices.values() or not _is_signed(card.device, card.endorsement, vouched):
            raise ProtocolError("a peer is not on the fleet's roster")


class Card(Wire):
    """A device's public keys."""

    device: bytes
    signing: bytes
    encryption: bytes
    endorsement: bytes

    def verify(self, signature: bytes, signed: bytes) -> None:
        try:
            Ed25519PublicKey.from_public_bytes(self.signing).verify(signature, signed)
        except (InvalidSignature, ValueError):
            raise ProtocolError(
                "a peer's signature does not hold: a message was changed, or is another's or for other settings"
            ) from None


class Identity(Wire):
    """A device's private keys, which never leave it."""

    card: Card
    signing: bytes
    encryption: bytes

    @classmethod
    def make(cls, device_key: ec.EllipticCurvePrivateKey) -> Self:
        signing, encryption = Ed25519PrivateKey.generate(), X25519PrivateKey.generate()
        public = signing.public_key().public_bytes_raw(), encryption.public_key().public_bytes_raw()
        card = Card(
            device=point_of(device_key.public_key()),
            signing=public[0],
            encryption=public[1],
            endorsement=device_key.sign(statement("card", *public), _ECDSA),
        )
        return cls(card=card, signing=signing.private_bytes_raw(), encryption=encryption.private_bytes_raw())

    def sign(self, signed: bytes) -> bytes:
        return Ed25519PrivateKey.from_private_bytes(self.signing).sign(signed)


@dataclass(frozen=True)
class Member:
    """A device in one run."""

    client: int
    identity: Identity
    roster: PeerRoster
    terms: bytes
    """A digest of the run and its settings. Peers who were told other ones cannot work together."""


@lru_cache(maxsize=4096)
def _is_signed(point: bytes, signature: bytes, signed: bytes) -> bool:
    try:
        ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, point).verify(signature, signed, _ECDSA)
    except (InvalidSignature, ValueError):
        return False
    return True
