"""Weighted sums of stored models.

Sums run in the order given, with plain additions and multiplications, so every machine rounds them alike.
"""

from collections.abc import Callable

import numpy as np

from .arrays import BLOCK, Layout, Model, blocks, is_float

BlockReader = Callable[[int, str, int, np.ndarray], None]
"""Fills its last argument with a source's flattened array of that name, from that element on."""

SumCache = dict[tuple[str, bytes], Model]
"""A worker's last long sum. On the full graph, all its clients need the same one."""

_WORTH_KEEPING = 8  # models in a sum


def mix(
    sources: np.ndarray,
    weights: np.ndarray,
    layout: Layout,
    read: BlockReader,
    generation: str,
    cache: SumCache | None = None,
) -> Model:
    """Sum of weight * source; integer counters take the maximum. `generation` identifies the models in `cache`."""
    mixed: Model = {}
    cache = {} if cache is None else cache
    for run, weight in runs_of(sources, weights):
        key = generation, run.tobytes()
        sums = cache.get(key) or _sum_of(run, layout, read)
        if len(run) >= _WORTH_KEEPING:
            cache.clear()
            cache[key] = sums
        for name, total in sums.items():
            if name not in mixed:
                mixed[name] = np.asarray(total * weight) if is_float(total) else total.copy()
            elif is_float(total):
                for mixed_block, block in blocks(mixed[name], total):
                    mixed_block += block * weight
            else:
                np.maximum(mixed[name], total, out=mixed[name])
    return mixed


def runs_of(sources: np.ndarray, weights: np.ndarray) -> list[tuple[np.ndarray, float]]:
    """Rising sources of equal weight are summed first and scaled once. On a regular graph that is the whole row."""
    starts = np.flatnonzero((np.diff(weights) != 0) | (np.diff(sources) <= 0)) + 1
    return list(zip(np.split(sources, starts), weights[[0, *starts]].tolist(), strict=True))


def _sum_of(sources: np.ndarray, layout: Layout, read: BlockReader) -> Model:
    first, *others = sources.tolist()
    total = {name: np.empty(shape, dtype) for name, dtype, shape in layout.entries}
    for name, array in total.items():
        accumulate, scratch = np.add if is_float(array) else np.maximum, np.empty(BLOCK, array.dtype)
        for index, (block,) in enumerate(blocks(array)):
            read(first, name, index * BLOCK, block)
            addend = scratch[: len(block)]
            for source in others:
                read(source, name, index * BLOCK, addend)
                accumulate(block, addend, out=block)
    return total
