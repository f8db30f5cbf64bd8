"""A model's change as fixed-point words, and the weighted mean of such changes."""

import numpy as np

from fedflower.blind import fixed_point
from fedflower.strategies import Model, Structure
from fedflower.strategies.arrays import is_float

_WEIGHT, _WIDE = "weight", "wide:"


def encode(model: Model, start: Model | None, structure: Structure, share: float, clients: int) -> Model:
    """Running statistics and counters can be large, so they take the wide words."""
    words = {_WEIGHT: fixed_point.wide(np.array([share]), clients)}
    for name, array in model.items():
        change = np.array(array if start is None else array - start[name]).reshape(-1)
        large = structure.statistics_in(name) if is_float(array) else slice(None)
        if change[large].size:
            words[_WIDE + name] = fixed_point.wide(change[large].astype(np.float64) * share, clients)
        if is_float(array):
            change[large] = 0
            words[name] = fixed_point.narrow(change, share)
    return words


def mean_of(total: Model, like: Model, start: Model | None, structure: Structure) -> Model | None:
    """There is none where no client had any weight."""
    values, mean = fixed_point.decoded(total), {}
    if not (weight := float(values[_WEIGHT][0])):
        return None
    for name, array in like.items():
        change = values.get(name, np.zeros(array.size))
        if _WIDE + name in values:
            change[structure.statistics_in(name) if is_float(array) else slice(None)] = values[_WIDE + name]
        found = change.reshape(array.shape) / weight + (0 if start is None else start[name])
        mean[name] = np.asarray(found if is_float(array) else np.rint(found), array.dtype)
    return mean
