"""A client's side of gossip: the weighted sum of its neighbours' models.

Sums run in the order given, with plain additions and multiplications, so every machine gets the same bits.
"""

from collections.abc import Callable

import numpy as np

from .arrays import BLOCK, Layout, Model, blocks, is_float

BlockReader = Callable[[int, str, int, np.ndarray], None]
"""Fills its last argument with a source's flattened array of that name, from that element on."""

_WORTH_KEEPING = 8  # models in a sum

_kept_sum: dict[tuple[str, bytes], Model] = {}


def mix(sources: np.ndarray, weights: np.ndarray, layout: Layout, read: BlockReader, generation: str) -> Model:
    """Sum of weight * source; integer counters take the maximum. `generation` identifies the models."""
    mixed: Model = {}
    # Rising sources of equal weight are summed first and scaled once. On a regular graph that is the whole row.
    starts = np.flatnonzero((np.diff(weights) != 0) | (np.diff(sources) <= 0)) + 1
    for run, run_weights in zip(np.split(sources, starts), np.split(weights, starts), strict=True):
        weight = float(run_weights[0])
        for name, total in _sum_of(run, layout, read, generation).items():
            if name not in mixed:
                mixed[name] = np.asarray(total * weight) if is_float(total) else total.copy()
            elif is_float(total):
                for mixed_block, block in blocks(mixed[name], total):
                    mixed_block += block * weight
            else:
                np.maximum(mixed[name], total, out=mixed[name])
    return mixed


def _sum_of(sources: np.ndarray, layout: Layout, read: BlockReader, generation: str) -> Model:
    """A worker keeps its last long sum: on the full graph, all its clients need the same one."""
    key = (generation, sources.tobytes())
    if key in _kept_sum:
        return _kept_sum[key]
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
    if len(sources) >= _WORTH_KEEPING:
        _kept_sum.clear()
        _kept_sum[key] = total
    return total
