"""The side at which a set's images are cached."""

from contextlib import suppress

import numpy as np

from fedflower.data.decode import UnreadableImageError, dimensions, quiet_decoders
from fedflower.data.source import EncodedSplit

_LARGEST_KEPT_SIZE = 224
_CHOSEN_SIZES = (32, 64, 128)
_SIZE_SAMPLE = 1000


def choose_size(part: EncodedSplit, seen: int) -> int:
    """`seen` is the side that the model sees, or 0. Small squares keep theirs, since enlarging them adds nothing."""
    count = len(part.labels)
    shapes = []
    with quiet_decoders():
        for row in np.linspace(0, count - 1, min(count, _SIZE_SAMPLE), dtype=int).tolist():
            with suppress(UnreadableImageError):
                shapes.append(dimensions(part.fetch([row])[0]))
    sides = {side for shape in shapes for side in shape}
    if len(sides) == 1 and max(sides) <= (seen or _LARGEST_KEPT_SIZE):
        return max(sides)
    typical = np.median([min(shape) for shape in shapes]) if shapes else 0
    return seen or max((size for size in _CHOSEN_SIZES if size <= typical), default=_CHOSEN_SIZES[0])
