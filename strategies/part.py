"""What strategies, aggregators, codecs and server optimizers have in common."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

Span = tuple[str, slice]
"""An array's name, and a slice of the flattened array."""

_MUTABLE = (dict, list, set, deque, np.ndarray, np.random.Generator)


@dataclass(frozen=True)
class Structure:
    """What an app knows about the numbers in its model. Positions count within the flattened array `array`."""

    layers: Sequence[Span] = ()
    array: str = ""
    statistics: slice = field(default_factory=lambda: slice(0, 0))
    """Running statistics, such as BatchNorm's. A variance must stay positive, so only average these."""
    dormant: Sequence[int] = ()
    """On the fast path, each of these numbers stands for many weights that no image reaches."""
    trained: Sequence[slice] = ()
    """The parameters that are not frozen."""

    def statistics_in(self, name: str) -> slice:
        return self.statistics if name.rpartition("/")[2] == self.array else slice(0, 0)

    def untrained_in(self, name: str) -> np.ndarray:
        """The positions that get no gradient: dormant weights and running statistics."""
        if name.rpartition("/")[2] != self.array:
            return np.zeros(0, dtype=np.int64)
        return np.concatenate([self.dormant, np.arange(self.statistics.start, self.statistics.stop)]).astype(np.int64)


_under_construction: ContextVar[dict[str, Any] | None] = ContextVar("under_construction", default=None)


@contextmanager
def building(options: str, structure: Structure) -> Iterator[None]:
    """Parts that are made in here have these from the start, so that their constructors can read them."""
    token = _under_construction.set({"options": options, "structure": structure})
    try:
        yield
    finally:
        _under_construction.reset(token)


class Part:
    """One replaceable step of a round."""

    name: ClassVar[str] = ""
    """What a config calls a built-in part."""
    label: ClassVar[str] = ""
    """Its name in reports; the name of the class unless it says otherwise."""
    exact_on_fast_path: ClassVar[bool] = False
    """Whether weights that get no gradient stay a multiple of their first values. Each class must say so itself."""

    skips_dormant: ClassVar[bool] = False
    """It is exact only because it passes those weights by. They then differ from the stock model's; no output does."""

    options: str = ""
    """The free text of `strategy-options`, `aggregator-options` or `compression-options`."""
    structure = Structure()

    def __new__(cls, *arguments: Any, **named: Any) -> Self:
        part = super().__new__(cls)
        # State in a class's own dict or list would leak from one run into the next, and miss the checkpoint.
        for name in dir(cls):
            if not name.startswith("__") and isinstance(value := getattr(cls, name, None), _MUTABLE):
                setattr(part, name, deepcopy(value))
        vars(part).update(_under_construction.get() or {})
        return part

    def __init_subclass__(cls) -> None:
        # What is true of a parent need not be true of its child, so these are never inherited.
        for attribute, value in (("name", ""), ("label", cls.__name__), ("exact_on_fast_path", False)):
            if attribute not in vars(cls):
                setattr(cls, attribute, value)

    @classmethod
    def check(cls, config: Any) -> None:
        """Raise InputError, before any training, where the part cannot work with this config."""


class Configurable(Part):
    @classmethod
    def from_config(cls, config: Any) -> Self:
        return cls()
