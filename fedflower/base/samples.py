"""A fixed sample of a model's weights, which stands for them all where clients are compared."""

import numpy as np

_BLOCKS, _BLOCK = 128, 32


def sampled_blocks(length: int) -> np.ndarray:
    """Positions in a vector of that length, with a row for each unbroken stretch."""
    starts = np.unique(np.linspace(0, max(0, length - _BLOCK), _BLOCKS).astype(np.int64))
    return starts[:, None] + np.arange(min(_BLOCK, length))
