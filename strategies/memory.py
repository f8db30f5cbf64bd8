"""Store the attributes that a part changes as it runs, so that it resumes exactly with no code of its own."""

import json
from collections import Counter, OrderedDict, defaultdict, deque
from enum import Enum
from logging import Logger
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from .arrays import Model, checksum, from_record, to_record

_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, dict, Counter, OrderedDict, int, float)
}
_CONSTANT = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, np.ufunc, PurePath, Enum, Logger, slice)


class _CannotStoreError(Exception):
    pass


class Memory:
    """Watches `owner` from the moment that it is built. Attributes that never change are left to its constructor.

    The owner's `_transient` names what is never stored. Its `stored_as` gives attributes the names that checkpoints
    know them by, and every built-in attribute that changes has one, so that renaming it loses nothing.
    """

    def __init__(self, owner: object) -> None:
        self._owner, self._ignored = owner, getattr(owner, "_transient", ())
        self._stored_as: dict[str, str] = getattr(owner, "stored_as", {})
        self._constants = {name: value for name, value in self._attributes().items() if _is_constant(value)}
        self._first = {name: _digest(value) for name, value in self._attributes().items()}

    def save(self, prefix: str, arrays: Model) -> tuple[dict[str, Any], list[str]]:
        """Returns JSON for `load`, and the attributes that no checkpoint can hold. Arrays go into `arrays`."""
        stored, unstored = {}, []
        for name, value in self._attributes().items():
            if name in self._constants and self._constants[name] is value:
                continue
            if (digest := _digest(value)) is None:
                unstored.append(f"`{name}`, a {type(value).__name__}")
            elif digest != self._first.get(name):
                stored[self._stored_as.get(name, name)] = _encode(value, f"{prefix}.{name}", arrays)
        return stored, unstored

    def load(self, stored: dict[str, Any], arrays: Model) -> None:
        attributes = {key: name for name, key in self._stored_as.items()}
        for key, tree in stored.items():
            setattr(self._owner, attributes.get(key, key), _decode(tree, arrays))

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._owner).items() if name not in self._ignored}


def _is_constant(value: object) -> bool:
    is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    return isinstance(value, _CONSTANT) or is_frozen or getattr(type(value), "model_config", {}).get("frozen", False)


def _digest(value: object) -> str | None:
    arrays: Model = {}
    try:
        return json.dumps(_encode(value, "", arrays)) + checksum(arrays) + str([a.shape for a in arrays.values()])
    except (_CannotStoreError, RecursionError):
        return None


def _encode(value: Any, key: str, arrays: Model) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return ["float", repr(value)]  # JSON has no infinity
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        arrays[key] = np.asarray(value)
        return ["array" if isinstance(value, np.ndarray) else "scalar", key]
    if kind is ArrayRecord:
        return ["record", _encode(from_record(value), key, arrays)]
    if kind is np.random.Generator:
        return ["generator", _encode(value.bit_generator.state, key, arrays)]
    if kind is defaultdict and value.default_factory in _COLLECTIONS.values():
        return ["defaultdict", _encode(dict(value), key, arrays), value.default_factory.__name__]
    if kind is deque:
        return ["deque", _encode(list(value), key, arrays), value.maxlen]
    if kind in _COLLECTIONS.values():
        items = value.items() if isinstance(value, dict) else value
        return [kind.__name__, [_encode(item, f"{key}.{index}", arrays) for index, item in enumerate(items)]]
    raise _CannotStoreError


def _decode(tree: Any, arrays: Model) -> Any:
    match tree:
        case ["float", text]:
            return float(text)
        case ["array", key]:
            return arrays[key].copy()
        case ["scalar", key]:
            return arrays[key][()]
        case ["record", model]:
            return to_record(_decode(model, arrays))
        case ["generator", state]:
            state = _decode(state, arrays)
            generator = np.random.Generator(getattr(np.random, state["bit_generator"])())
            generator.bit_generator.state = state
            return generator
        case ["defaultdict", items, factory]:
            return defaultdict(_COLLECTIONS[factory], _decode(items, arrays))
        case ["deque", items, length]:
            return deque(_decode(items, arrays), length)
        case [name, items]:
            kind, decoded = _COLLECTIONS[name], [_decode(item, arrays) for item in items]
            return kind(dict(decoded) if issubclass(kind, dict) else decoded)
    return tree
