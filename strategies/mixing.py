"""A client's side of gossip: the weighted sum of its neighbours' models.

Sums run in the order given, with plain additions and multiplications, so every machine gets the same bits.
"""

from collections.abc import Callable

import numpy as np

from .arrays import Model, blocks, is_float

_OPEN_AT_ONCE = 32
_WORTH_KEEPING = 8  # models in a sum

_kept_sum: dict[tuple[str, bytes], Model] = {}


def mix(sources: np.ndarray, weights: np.ndarray, read: Callable[[int], Model], generation: str) -> Model:
    """Sum of weight * read(source); integer counters take the maximum. `generation` identifies the models."""
    mixed: Model = {}
    # Rising sources of equal weight are summed first and scaled once. On a regular graph that is the whole row.
    starts = np.flatnonzero((np.diff(weights) != 0) | (np.diff(sources) <= 0)) + 1
    for run, run_weights in zip(np.split(sources, starts), np.split(weights, starts), strict=True):
        weight = float(run_weights[0])
        for name, total in _sum_of(run, read, generation).items():
            if name not in mixed:
                mixed[name] = np.asarray(total * weight) if is_float(total) else total.copy()
            elif is_float(total):
                for mixed_block, block in blocks(mixed[name], total):
                    mixed_block += block * weight
            else:
                np.maximum(mixed[name], total, out=mixed[name])
    return mixed


def _sum_of(sources: np.ndarray, read: Callable[[int], Model], generation: str) -> Model:
    """A worker keeps its last long sum: on the full graph, all its clients need the same one."""
    if len(sources) == 1:
        return read(int(sources[0]))
    key = (generation, sources.tobytes())
    if key in _kept_sum:
        return _kept_sum[key]
    total = {name: array.copy() for name, array in read(int(sources[0])).items()}
    for start in range(1, len(sources), _OPEN_AT_ONCE):
        models = [read(int(source)) for source in sources[start : start + _OPEN_AT_ONCE]]
        for name, array in total.items():
            accumulate = np.add if is_float(array) else np.maximum
            for total_block, *model_blocks in blocks(array, *(model[name] for model in models)):
                for block in model_blocks:
                    accumulate(total_block, block, out=total_block)
    if len(sources) >= _WORTH_KEEPING:
        _kept_sum.clear()
        _kept_sum[key] = total
    return total
