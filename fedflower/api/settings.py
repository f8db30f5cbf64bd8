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


def inputs_folder(out: str | Path | None) -> Path:
    """Beside the run or study: the cache may be deleted, and a run's folder gets passed on."""
    return (Path(out).expanduser().resolve().parent if out else Path("runs").resolve()) / INPUTS


class Settings:
    def __init__(
        self, given: Mapping[str, Any], base: Mapping[str, Any] | None, inputs: Path, dataset: Any = None
    ) -> None:
        """`base` has the values that `given` changes, or is None where they vary. `dataset` is base's, as an object."""
        if scripts.is_loading.get():
            raise InputError("its definition depends on a run's result, or on a statement that starts a run")
        given = {canonical_key(key): value for key, value in given.items()}
        self._inputs, self._dataset = inputs, dataset
        if "dataset" in given:
            self._dataset = given["dataset"] if _is_object(given["dataset"]) else None
        self.values: dict[str, Any] = {}
        self._base = {} if base is None and "dataset" in given else base
        for key in sorted(given, key=lambda key: key == "partition"):  # which needs to know the data
            self.values |= resolve_paths(dotted(key, self._typed(key, given[key])), Path.cwd())
        if "tune" in given:
            self.values["tune"] = self.lists(given["tune"])

    def lists(self, axes: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
        """A sweep's axes, or the values that it tunes."""
        if not isinstance(axes, Mapping):
            raise InputError(f'axes and tune are dicts of lists, such as {{"seed": [0, 1, 2]}}, and not {axes!r:.60}.')
        lists = {canonical_key(name): _listed(name, values) for name, values in axes.items()}
        points = {name: [_point(name, value) for value in each] for name, each in lists.items()}
        varies_data = any("dataset" in map(canonical_key, point) for each in points.values() for point in each)
        base = None if varies_data or self._base is None else {**self._base, **self.values}
        typed = {
            name: [Settings(point, base, self._inputs, self._dataset).values for point in each]
            for name, each in points.items()
        }
        return {
            name: [point[name] for point in each] if all(point.keys() == {name} for point in each) else each
            for name, each in typed.items()
        }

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

            if self._base is None:
                raise InputError("This partition belongs to one data set. Give dataset beside it, in each arm.")
            return str(store_partition(value, self._dataset, {**self._base, **self.values}, self._inputs))
        return value if key == "tune" else plain(value)


def _is_object(value: Any) -> bool:
    return not isinstance(value, str | os.PathLike)


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{name} needs a list of values, and has {values!r:.60}.")
    return list(values)


def _point(name: str, value: Any) -> Mapping[str, Any]:
    """A dict on an axis is an arm, which sets several keys, unless the axis's own key takes a dict."""
    takes_dict = name in ("dataset", "partition") or name.endswith("-options")
    is_arm = isinstance(value, Mapping) and (not takes_dict or name in value)
    return value if is_arm else {name: value}
