"""Real numbers as whole ones that can be masked. A value that could make a sum wrap around is refused.

An array travels in 32 bits where its holders' weights add up to 1, so that the sum stays within the range of each.
Any other takes 64 bits.
"""

import numpy as np

from fedflower.strategies import Model

NARROW_RANGE = 512.0
_NARROW_STEP, _WIDE_STEP = 2.0**-22, 2.0**-30
_SLACK = 1 - 2.0**-16  # for the rounding of the weights and of each value


def narrow(values: np.ndarray, share: float) -> np.ndarray:
    """`share` is this client's part of the whole weight."""
    _check(values, NARROW_RANGE * _SLACK)
    return np.rint(np.multiply(values, share / _NARROW_STEP, dtype=np.float64)).astype(np.int32).view(np.uint32)


def wide(values: np.ndarray, clients: int) -> np.ndarray:
    _check(values, 2.0**63 * _WIDE_STEP / clients * _SLACK)
    return np.rint(np.asarray(values, np.float64) / _WIDE_STEP).astype(np.int64).view(np.uint64)


def decoded(words: Model) -> Model:
    def values(array: np.ndarray) -> np.ndarray:
        return array.view(np.int32) * _NARROW_STEP if array.dtype == np.uint32 else array.view(np.int64) * _WIDE_STEP

    return {name: values(array) for name, array in words.items()}


def _check(values: np.ndarray, limit: float) -> None:
    if np.size(values) and not max(-float(np.min(values)), float(np.max(values))) < limit:
        raise FloatingPointError("a value is NaN, infinite or outside the range that a masked sum can carry")
