"""Counts the pictures that two devices share, without showing a picture's hash to anyone.

Each device multiplies its hashes, as points of Curve25519, by a secret, and then the other's by the same secret. Equal
hashes end as equal tokens. Each list is sorted, which hides whose token is which. This is the protocol for the size of
an intersection from "Information Sharing Across Private Databases" (Agrawal, Evfimievski and Srikant).
"""

import hashlib
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

TOKEN_BYTES = 32


def tokens_of(hashes: Iterable[bytes], secret: bytes) -> np.ndarray:
    return blinded((hashlib.sha256(each).digest() for each in hashes), secret)


def blinded(points: Iterable[bytes | np.ndarray], secret: bytes) -> np.ndarray:
    """A row of bytes for each point."""
    key = X25519PrivateKey.from_private_bytes(secret)
    tokens = sorted(key.exchange(X25519PublicKey.from_public_bytes(bytes(point))) for point in points)
    return np.frombuffer(b"".join(tokens), np.uint8).reshape(-1, TOKEN_BYTES)


def count_shared(first: np.ndarray, second: np.ndarray) -> int:
    return len(set(map(bytes, first)) & set(map(bytes, second)))
