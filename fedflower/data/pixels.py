"""One scaling to 8 bits for all of a set's deep images: those with 16-bit, 32-bit or float pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedflower.base.errors import InputError
from fedflower.config.keys.data import AUTO_RANGE, FULL_RANGE, pixel_bounds

WHITE = 65535
SIXTEEN_BITS = f"0,{WHITE}"
USUAL_RANGES = (AUTO_RANGE, FULL_RANGE, SIXTEEN_BITS, "0,1", "0,255")
"""These follow from the type of the pixels, so sets that never meet agree on them."""
_OUTLYING_SHARE = 0.005
_NO_DATA = -9999  # and below: what maps and padded scans hold where nothing was measured
_OVERSHOOT = 0.05  # resampling leaves floats a little outside their range


class Extent(NamedTuple):
    """The values of one deep image. `low` and `high` leave out padding and stray pixels."""

    is_float: bool
    lowest: float
    highest: float
    low: float
    high: float
    has_eight_bits: bool
    """It is an 8-bit image in a wider type, so the type's own range loses nothing."""


def measure(pixels: np.ndarray) -> Extent:
    is_float = pixels.dtype.kind == "f"
    values = pixels[np.isfinite(pixels) & (pixels > _NO_DATA)]
    if not values.size:
        values = np.zeros(1)
    lowest, highest = float(values.min()), float(values.max())
    inner = values[(values != 0) & (values != np.int32(WHITE))]  # which a float16 cannot hold
    low, high = np.inf, -np.inf
    if inner.size:
        stray = min(int(np.ceil(_OUTLYING_SHARE * inner.size)), (inner.size - 1) // 2)
        low, high = np.partition(inner, (stray, -1 - stray))[[stray, -1 - stray]].tolist()
    has_eight_bits = not is_float and lowest >= 0 and highest <= WHITE and not (values % 257).any()
    return Extent(is_float, lowest, highest, low, high, has_eight_bits)


def choose_range(extents: Sequence[Extent]) -> str:
    """The value of `pixel-range` for these images: the usual one for their type if they fill enough of it."""
    kinds = [kind for is_float in (False, True) if (kind := [one for one in extents if one.is_float == is_float])]
    ranges = list(map(_range_of_kind, kinds))
    if len(ranges) < 2:
        return ranges[0] if ranges else AUTO_RANGE
    if set(ranges) <= set(USUAL_RANGES):
        return FULL_RANGE
    raise InputError(
        f"The whole-number images span {ranges[0]} and the float images {ranges[1]}, so they may be in different "
        "units. Convert them to one type, or set pixel-range to the values for black and white, as LOW,HIGH."
    )


def _range_of_kind(extents: Sequence[Extent]) -> str:
    is_float = extents[0].is_float
    lowest, highest = min(one.lowest for one in extents), max(one.highest for one in extents)
    low, high = min(one.low for one in extents), max(one.high for one in extents)
    if low > high or (is_float and low == high):
        low, high = lowest, highest
    white = WHITE if not is_float else 1 if highest <= 1 + _OVERSHOOT else 255
    fits = -_OVERSHOOT * white <= lowest and highest <= (1 + _OVERSHOOT) * white
    if lowest == highest or all(one.has_eight_bits for one in extents) or (fits and high - low >= white / 4):
        return f"0,{white}"
    # The margin keeps a small bright spot, while a hot pixel far beyond it only turns white.
    margin = max(high - low, 0 if is_float else 255)
    bounds = max(lowest, low - margin), min(highest, high + margin)
    return ",".join(str(np.float32(bound)) if is_float else str(int(bound)) for bound in bounds)


def to_bytes(pixels: np.ndarray, pixel_range: str) -> np.ndarray:
    values = pixels.astype(np.float32)
    if pixel_range in (AUTO_RANGE, FULL_RANGE):
        low, high = 0.0, float(WHITE if pixels.dtype.kind != "f" else 1 if np.nan_to_num(values).max() <= 1 else 255)
    else:
        low, high = pixel_bounds(pixel_range)
    return np.rint((np.nan_to_num(values, nan=low).clip(low, high) - low) * (255 / (high - low))).astype(np.uint8)
