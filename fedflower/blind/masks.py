"""The keys and masks of a sum: X25519, HKDF-SHA256, and AES-256 in counter mode as the generator."""

from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedflower.base.errors import ProtocolError
from fedflower.blind.statements import statement
from fedflower.strategies import Model

_BYTES_AT_ONCE = 2**18
_ZEROS = memoryview(bytes(_BYTES_AT_ONCE))

SignedSeed = tuple[bytes, bool]
"""A mask's key, and whether the mask is added or subtracted."""


def public_of(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def agree(private: bytes, public: bytes, purpose: str, *fields: object) -> bytes:
    try:
        shared = X25519PrivateKey.from_private_bytes(private).exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise ProtocolError("a peer's key is not sound") from None
    return HKDF(hashes.SHA256(), 32, None, statement(purpose, *fields)).derive(shared)


def pair_seed(private: bytes, client: int, public: bytes, peer: int) -> SignedSeed:
    """Both of a pair get the same mask, with opposite signs."""
    return agree(private, public, "mask", *sorted((client, peer))), client > peer


def apply_masks(words: Model, seeds: Iterable[SignedSeed]) -> None:
    """In place, and modulo each array's word size. One stream covers the arrays in the order of their names."""
    # Each key makes one mask only, so the counter may start at 0.
    streams = [(Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor(), adds) for key, adds in seeds]
    buffer = bytearray(_BYTES_AT_ONCE + 15)
    for name in sorted(words):
        flat = words[name].reshape(-1)
        step = _BYTES_AT_ONCE // flat.itemsize
        for block in (flat[start : start + step] for start in range(0, len(flat), step)):
            mask = np.frombuffer(buffer, flat.dtype.newbyteorder("<"), len(block))
            for stream, adds in streams:
                stream.update_into(_ZEROS[: block.nbytes], buffer)
                (np.add if adds else np.subtract)(block, mask, out=block)
