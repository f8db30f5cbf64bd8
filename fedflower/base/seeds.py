"""Randomness derives from (seed, purpose, round, client), so no generator state is ever saved. Privacy's does not."""

import secrets
import zlib

import numpy as np


def generator(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """An independent stream for one purpose; `keys` are usually the round and the client."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *keys)))


def secret_generator() -> np.random.Generator:
    """A stream that nobody can repeat, since the operating system's randomness starts it."""
    return np.random.default_rng(secrets.randbits(256))
