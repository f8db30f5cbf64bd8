"""Shamir's secret sharing, for secrets of 32 bytes. Client i's share is a random polynomial's value at i + 1."""

import math
import secrets
from collections.abc import Iterable, Mapping
from functools import lru_cache, reduce

from fedflower.base.errors import ProtocolError

SECRET_BYTES, _SHARE_BYTES = 32, 33
_PRIME, _MOST_CLIENTS = 2**256 + 297, 2**32


def split(secret: bytes, threshold: int, clients: Iterable[int]) -> dict[int, bytes]:
    coefficients = [*(secrets.randbelow(_PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]

    def value_at(x: int) -> int:
        if not 0 < x <= _MOST_CLIENTS:  # at a multiple of the prime, the share would be the secret
            raise ProtocolError("a peer has a number that no client can have")
        return reduce(lambda total, coefficient: (total * x + coefficient) % _PRIME, coefficients)

    return {client: value_at(client + 1).to_bytes(_SHARE_BYTES) for client in clients}


def join(shares: Mapping[int, bytes]) -> bytes:
    """It needs at least the threshold of shares."""
    terms = zip(_lagrange(tuple(shares)), shares.values(), strict=True)
    if (secret := sum(factor * int.from_bytes(share) for factor, share in terms) % _PRIME) >> 8 * SECRET_BYTES:
        raise ProtocolError("the shares do not make a secret")
    return secret.to_bytes(SECRET_BYTES)


@lru_cache(maxsize=1)
def _lagrange(clients: tuple[int, ...]) -> list[int]:
    def factor(own: int) -> int:
        others = [client for client in clients if client != own]
        return math.prod(c + 1 for c in others) * pow(math.prod(c - own for c in others), -1, _PRIME) % _PRIME

    return list(map(factor, clients))
