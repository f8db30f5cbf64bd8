"""A model as named numpy arrays, and streaming arithmetic on such models."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from flwr.app import Array, ArrayRecord

Model = dict[str, np.ndarray]

BLOCK = 65_536  # elements: a few blocks fit in a core's cache, so temporaries never reach main memory


def to_record(model: Model) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in model.items()})


def from_record(record: ArrayRecord) -> Model:
    return {name: array.numpy() for name, array in record.items()}


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f"


def blocks(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Matching flat slices of equally sized arrays. Slices of a contiguous array are views."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, BLOCK):
        yield [array[start : start + BLOCK] for array in flat]


@dataclass(frozen=True)
class Layout:
    """The name, dtype and shape of each of a model's arrays."""

    entries: tuple[tuple[str, str, tuple[int, ...]], ...]

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(tuple((name, array.dtype.str, array.shape) for name, array in model.items()))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(tuple((name, dtype, tuple(shape)) for name, dtype, shape in json.loads(text)))

    def to_json(self) -> str:
        return json.dumps(self.entries)

    @property
    def sizes(self) -> list[int]:
        return [np.dtype(dtype).itemsize * math.prod(shape) for _, dtype, shape in self.entries]

    @property
    def nbytes(self) -> int:
        return sum(self.sizes)


def defect(model: Model, layout: Layout) -> str | None:
    """Why `model` must not enter an average, or None when it may."""
    if set(model) != {name for name, _, _ in layout.entries}:
        return f"wrong arrays: {sorted(model)[:5]}"
    for name, dtype, shape in layout.entries:
        array = model[name]
        if array.shape != shape or array.dtype.str != dtype:
            return f"wrong shape: {name} is {array.dtype} {array.shape}, not {np.dtype(dtype)} {shape}"
        if is_float(array) and not all(np.isfinite(block).all() for (block,) in blocks(array)):
            return "NaN or infinity in the model"
    return None


class Average:
    """A weighted mean, summed in float64 as models arrive. Integer arrays are counters and take their maximum."""

    def __init__(self) -> None:
        self.weight = 0.0
        self._sums: Model = {}
        self._dtypes: dict[str, np.dtype] = {}

    def add(self, model: Model, weight: float = 1.0) -> None:
        if weight == 0:
            return
        for name, array in model.items():
            if name not in self._sums:
                self._dtypes[name] = array.dtype
                self._sums[name] = np.zeros(array.shape) if is_float(array) else array.copy()
            total = self._sums[name]
            if not is_float(array):
                np.maximum(total, array, out=total)
            elif weight == 1:
                total += array
            else:
                for total_block, block in blocks(total, array):
                    total_block += np.multiply(block, weight, dtype=np.float64)
        self.weight += weight

    def result(self) -> Model:
        return {
            name: np.asarray(total / self.weight if is_float(total) else total, dtype=self._dtypes[name])
            for name, total in self._sums.items()
        }


def squared_distance(first: Model, second: Model) -> float:
    total = 0.0
    for name, array in first.items():
        if is_float(array):
            for first_block, second_block in blocks(array, second[name]):
                difference = first_block - second_block
                total += float(np.einsum("i,i", difference, difference))
    return total
