"""The caller's Python objects as the plain values of a config."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fedflower.api.own_code import spec_of
from fedflower.base import scripts
from fedflower.base.errors import InputError
from fedflower.config import canonical_key
from fedflower.config.files import resolve_paths
from fedflower.config.options import dotted
from fedflower.config.values import plain

INPUTS = "fedflower-inputs"
UNKNOWN = object()
"""The data set, where a sweep varies it or a file names it."""


def inputs_folder(out: str | Path | None) -> Path:
    """Beside the run or study: the cache may be deleted, and a run's folder gets passed on."""
    return (Path(out).expanduser().resolve().parent if out else Path("runs").resolve()) / INPUTS


class Settings:
    def __init__(self, given: Mapping[str, Any], base: Mapping[str, Any], inputs: Path, dataset: Any = None) -> None:
        """`base` has the values that `given` changes. `dataset` is the object behind base's, if any, or UNKNOWN."""
        if scripts.is_loading.get():
            raise InputError("its definition depends on a run's result, or on a statement that starts a run")
        given = {canonical_key(key): value for key, value in given.items()}
        self._base, self._inputs, self._dataset = base, inputs, dataset
        if "dataset" in given:
            self._dataset = given["dataset"] if _is_object(given["dataset"]) else None
        self.values: dict[str, Any] = {}
        for key in sorted(given, key=lambda key: key in ("partition", "tune")):  # which need to know the data
            self.values |= resolve_paths(dotted(key, self._typed(key, given[key])), Path.cwd())

    def lists(self, axes: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
        """A sweep's axes, or the values that it tunes."""
        if not isinstance(axes, Mapping):
            raise InputError(f'axes and tune are dicts of lists, such as {{"seed": [0, 1, 2]}}, and not {axes!r:.60}.')
        points = {canonical_key(name): _points(canonical_key(name), values) for name, values in axes.items()}
        varies_data = any("dataset" in map(canonical_key, point) for each in points.values() for point in each)
        base, dataset = {**self._base, **self.values}, UNKNOWN if varies_data else self._dataset
        lists = {}
        for name, each in points.items():
            typed = [Settings(point, base, self._inputs, dataset).values for point in each]
            lists[name] = [point[name] for point in typed] if all(point.keys() == {name} for point in typed) else typed
        return lists

    def _typed(self, key: str, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if key == "dataset" and _is_object(value):
            from fedflower.api.own_data import store_dataset

            return str(store_dataset(value, self._inputs))
        if callable(value):
            return spec_of(key, value)
        if key == "partition" and _is_object(value):
            from fedflower.api.own_split import store_partition

            if self._dataset is UNKNOWN:
                raise InputError("This partition belongs to one data set. Give dataset beside it, or both in each arm.")
            return str(store_partition(value, self._dataset, {**self._base, **self.values}, self._inputs))
        return self.lists(value) if key == "tune" else plain(value)


def _is_object(value: Any) -> bool:
    return not isinstance(value, str | os.PathLike)


def _points(name: str, values: Any) -> list[Mapping[str, Any]]:
    """A dict on an axis is an arm, which sets several keys, unless the axis's own key takes a dict."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{name} needs a list of values, and has {values!r:.60}.")
    takes_dict = name in ("dataset", "partition") or name.endswith("-options")

    def is_arm(value: Any) -> bool:
        return isinstance(value, Mapping) and (not takes_dict or name in (canonical_key(str(key)) for key in value))

    return [value if is_arm(value) else {name: value} for value in values]
