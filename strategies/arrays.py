"""A model as named numpy arrays, and streaming arithmetic on such models."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash
from flwr.app import Array, ArrayRecord

Model = dict[str, np.ndarray]

BLOCK = 65_536  # elements: a few blocks fit in a core's cache, so temporaries never reach main memory
NOT_FINITE = "NaN or infinity in the model"


def to_record(model: Model) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in model.items()})


def from_record(record: ArrayRecord) -> Model:
    return {name: array.numpy() for name, array in record.items()}


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f"


def part_of(model: Model, part: str) -> Model:
    """A message is named parts. The model's arrays have plain names, and those of any other part are "PART/NAME"."""
    prefix = f"{part}/"
    return {name.removeprefix(prefix): array for name, array in model.items() if name.startswith(prefix)}


def with_part(model: Model, part: str, arrays: Model) -> Model:
    others = {name: array for name, array in model.items() if not name.startswith(f"{part}/")}
    return others | {f"{part}/{name}": array for name, array in arrays.items()}


def with_parts(model: Model, parts: dict[str, Model]) -> Model:
    for part, arrays in parts.items():
        model = with_part(model, part, arrays)
    return model


def without_parts(model: Model) -> Model:
    return {name: array for name, array in model.items() if "/" not in name} or model


def float_zeros(model: Model) -> Model:
    return {name: np.zeros_like(array) for name, array in model.items() if is_float(array)}


def model_bytes(model: Model) -> int:
    return sum(array.nbytes for array in model.values())


def raw_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def checksum(model: Model) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(model):
        digest.update(raw_bytes(model[name]).data)
    return digest.hexdigest()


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

    def without_parts(self) -> "Layout":
        return Layout(tuple(entry for entry in self.entries if "/" not in entry[0]))

    def conform(self, model: Model) -> Model:
        """`model` in this order and these types, since numpy's arithmetic often widens them. It copies only to cast."""
        if stray := model.keys() ^ {name for name, _, _ in self.entries}:
            raise ValueError(
                f"the model must have the arrays {[name for name, _, _ in self.entries]}, but {min(stray)!r} differs"
            )
        for name, _, shape in self.entries:
            if np.shape(model[name]) != shape:
                raise ValueError(f"the array {name!r} must have shape {shape}, not {np.shape(model[name])}")
        return {name: np.asarray(model[name], dtype) for name, dtype, _ in self.entries}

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
            return NOT_FINITE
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
