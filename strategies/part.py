"""What strategies, aggregators, codecs and server optimizers have in common."""

from abc import ABC
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from fedflower.base.errors import InputError

from .hooks import logging_hooks

Span = tuple[str, slice]
"""An array's name, and a slice of the flattened array."""

Kind = TypeVar("Kind", bound=type)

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


class Part(ABC):  # noqa: B024
    """One replaceable step of a round."""

    name: ClassVar[str] = ""
    """What a config calls a built-in part."""
    label: ClassVar[str] = ""
    """Its name in reports; the name of the class unless it says otherwise."""
    exact_on_fast_path: ClassVar[Any] = False
    """Whether weights that get no gradient stay a multiple of their first values. Each class must say so itself."""
    skips_dormant: ClassVar[bool] = False
    """It is exact only because it passes those weights by. They then differ from the stock model's; no output does."""
    stored_as: ClassVar[Mapping[str, str]] = {}
    """The names that checkpoints give to attributes. Any other attribute is stored under its own."""

    # `for_run` sets these three.
    config: Any = None
    options: Any = ""
    """The part's `Options` where it declares any, and otherwise the text of its key, such as `strategy-options`."""
    structure = Structure()

    def __new__(cls, *arguments: Any, **named: Any) -> Self:
        part = super().__new__(cls)
        # State in a class's own dict or list would leak from one run into the next, and miss the checkpoint.
        for name in dir(cls):
            if not name.startswith("__") and isinstance(value := getattr(cls, name, None), _MUTABLE):
                setattr(part, name, deepcopy(value))
        return part

    def __init_subclass__(cls, is_for_run: bool = False) -> None:
        # What is true of a parent need not be true of its child, so these are never inherited.
        for attribute, value in (("name", ""), ("label", cls.__name__), ("exact_on_fast_path", False)):
            if attribute not in vars(cls) and not is_for_run:
                setattr(cls, attribute, value)

    @classmethod  # noqa: B027
    def check(cls, config: Any) -> None:
        """Raise InputError, before any training, where the part cannot work with this config."""


class Configurable(Part):
    @classmethod
    def from_config(cls, config: Any) -> Self:
        return cls()


def for_run(kind: Kind, **attributes: Any) -> Kind:
    """The class with one run's settings as attributes, which its class methods and its constructor can then read."""
    namespace = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, **logging_hooks(kind)}
    return type(kind)(kind.__name__, (kind,), namespace | attributes, is_for_run=True)


def is_exact_on_fast_path(kind: Any, config: Any) -> bool:
    """What a part or a local rule claims: True, False, or a class method that tells from the config."""
    claim = kind.exact_on_fast_path
    with suppress(TypeError):
        claim = claim(config) if callable(claim) else claim
    if not isinstance(claim, bool | np.bool_):
        raise InputError(
            f"{kind.__name__}.exact_on_fast_path must be True, False, or a @classmethod that takes the config and "
            "returns one of these."
        )
    return bool(claim)
