"""A model that only its sender's neighbours can read.

It is encrypted once with AES-256-GCM under a fresh key, which HPKE (RFC 9180) wraps for each reader. HPKE's base mode
does not tell who sent a message, and any reader has the key, so the sender signs the wraps and the ciphertext's hash.
"""

import hashlib
import os
from collections.abc import Mapping

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from safetensors.numpy import load, save

from fedflower.base.errors import ProtocolError
from fedflower.blind.identity import Card, Member
from fedflower.blind.statements import Wire, digest, statement
from fedflower.strategies import Model

CIPHERTEXT, ENVELOPE = "ciphertext", "envelope"
_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_NONCE = bytes(12)  # each key encrypts one message


class Readers(Wire):
    cards: dict[int, Card]


class Envelope(Wire):
    card: Card
    round: int
    wraps: dict[int, bytes]
    signature: bytes


def seal(member: Member, server_round: int, first: bytes, model: Model, readers: Mapping[int, Card]) -> Model:
    """`first` is the digest of the run's first model. The sender is always one of the readers."""
    for card in readers.values():
        member.roster.admit(card)
    card, key = member.identity.card, os.urandom(32)
    origin = _origin(member, first, server_round, member.client, card)
    ciphertext = AESGCM(key).encrypt(
        _NONCE, save({k: np.require(a, requirements="C") for k, a in model.items()}), origin
    )
    wraps = {
        reader: _SUITE.encrypt(key, X25519PublicKey.from_public_bytes(each.encryption), _address(origin, reader))
        for reader, each in {**readers, member.client: card}.items()
    }
    signature = member.identity.sign(_signed(origin, wraps, ciphertext))
    envelope = Envelope(card=card, round=server_round, wraps=wraps, signature=signature)
    return {CIPHERTEXT: np.frombuffer(ciphertext, np.uint8), ENVELOPE: envelope.to_array()}


def unseal(member: Member, server_round: int, first: bytes, sender: int, sealed: Model) -> Model:
    """A neighbour's model must be from `server_round`. The client's own may be older, since it may have been away."""
    envelope, ciphertext = Envelope.from_array(sealed.get(ENVELOPE)), sealed[CIPHERTEXT].tobytes()
    is_own = sender == member.client
    member.roster.admit(envelope.card)
    if is_own != (envelope.card.device == member.identity.card.device):
        raise ProtocolError("a sealed model is not from the device that it is said to be from")
    if not (envelope.round <= server_round if is_own else envelope.round == server_round):
        raise ProtocolError("a sealed model is from another round")
    origin = _origin(member, first, envelope.round, sender, envelope.card)
    envelope.card.verify(envelope.signature, _signed(origin, envelope.wraps, ciphertext))
    try:
        private = X25519PrivateKey.from_private_bytes(member.identity.encryption)
        key = _SUITE.decrypt(envelope.wraps[member.client], private, _address(origin, member.client))
        return load(AESGCM(key).decrypt(_NONCE, ciphertext, origin))
    except (KeyError, InvalidTag, ValueError):
        raise ProtocolError("a sealed model is not meant for this device") from None


def _origin(member: Member, first: bytes, server_round: int, sender: int, card: Card) -> bytes:
    """With the sender's keys in it, nobody can pass off another's model by signing it anew."""
    return digest("origin", member.terms, first, server_round, sender, card)


def _address(origin: bytes, reader: int) -> bytes:
    return digest("wrap", origin, reader)


def _signed(origin: bytes, wraps: Mapping[int, bytes], ciphertext: bytes) -> bytes:
    return statement("sealed model", origin, sorted(wraps.items()), hashlib.sha256(ciphertext).digest())
