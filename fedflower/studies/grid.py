"""A sweep file, and the named configs that it stands for."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from fedflower.base.errors import InputError, did_you_mean
from fedflower.config import FIELDS, KEYS, Config, Role, canonical_key, keys_where
from fedflower.config.files import (
    canonical_table,
    find_file,
    overlay,
    preset_folder,
    read_toml,
    read_values,
    resolve_paths,
)
from fedflower.config.options import key_of
from fedflower.config.reference import read_where
from fedflower.experiment.choices import settle
from fedflower.experiment.graphs import topology_of
from fedflower.runs.checkpoint import checksum
from fedflower.runs.plugin_hashes import plugin_specs
from fedflower.strategies import Traits
from fedflower.theory import matched_clients

MAX_RUNS = 2000
_MATCHED = re.compile(r"(\d+)\s*x\s+(.+)", re.IGNORECASE)
_SET_BY_THE_STUDY = keys_where(lambda key: key.role is Role.LAUNCH and key.name != "accept-changed-code")
_ARM_NAME = "name"

Axis = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Study:
    title: str
    runs: dict[str, Config]
    notes: tuple[str, ...] = ()
    arm_names: Mapping[str, str] = field(default_factory=dict)
    """By a run's identity, what reports call it."""
    baseline: str = ""


def read_sweep(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Study:
    """`overrides` win over the file, its axes included."""
    file = find_file(source, preset_folder() / "sweeps")
    content = canonical_table(read_toml(file), file)
    title, base, axes = content.pop("title", file.stem), content.pop("base", None), content.pop("axes", None)
    baseline = " ".join(str(content.pop("baseline", "")).split())
    if strays := [key for key, value in content.items() if isinstance(value, dict)]:
        raise InputError(f"{file} has the table [{strays[0]}]. A sweep file has config keys, then one table: [axes].")
    if not isinstance(axes, dict) or not axes:
        raise InputError(f"{file} needs an [axes] table with at least one list, such as seed = [0, 1, 2].")
    if base is not None and (file.parent / str(base)).is_file():
        base = file.parent / str(base)
    fixed = {**read_values(None if base is None else str(base)), **resolve_paths(content, file.parent)}
    lists = [_axis(file, name, values) for name, values in canonical_table(axes, file).items()]
    if sum(any(_ARM_NAME in point for point in axis) for axis in lists) > 1:
        raise InputError(f"{file} has names on two axes. Name the arms of one, and the report labels the others.")
    runs, arm_names = _expand(fixed, lists, overrides)
    arms = {name.casefold(): name for name in arm_names.values()}
    if baseline and baseline.casefold() not in arms:
        raise InputError(
            f"{file}: baseline = {baseline!r} must be the name of an arm, as in {{ name = {baseline!r}, ... }}."
            + did_you_mean(baseline, list(arms.values()))
        )
    notes = _notes_on_idle_keys(lists, runs, overrides or {}, content)
    return Study(str(title), runs, notes, arm_names, arms.get(baseline.casefold(), ""))


def expand(
    fixed: Mapping[str, Any], axes: Sequence[Axis], overrides: Mapping[str, Any] | None = None
) -> dict[str, Config]:
    """A config for every combination, the last axis changing fastest. Combinations that mean the same run merge."""
    return _expand(fixed, axes, overrides)[0]


def _expand(
    fixed: Mapping[str, Any], axes: Sequence[Axis], overrides: Mapping[str, Any] | None
) -> tuple[dict[str, Config], dict[str, str]]:
    if (count := math.prod(map(len, axes))) > MAX_RUNS:
        raise InputError(f"The grid has {count:,} runs, and the limit is {MAX_RUNS:,}. Split it into several sweeps.")
    runs: dict[str, Config] = {}
    seen, arm_names = set(), dict[str, str]()
    for combination in product(*axes):
        varied = {key: value for point in combination for key, value in point.items() if key != _ARM_NAME}
        try:
            config = _resolved(overlay(overlay(fixed, varied), overrides or {}))
        except InputError as error:
            raise InputError(
                f"In the run with {', '.join(f'{k} = {v!r}' for k, v in varied.items())}: {error}"
            ) from None
        if (identity := identity_of(config)) not in seen:
            seen.add(identity)
            name = _name(config, list(varied))
            runs[f"{name}_{identity[:8]}" if name in runs else name] = config
        if arm := ", ".join(" ".join(str(point[_ARM_NAME]).split()) for point in combination if _ARM_NAME in point):
            arm_names.setdefault(identity, arm)
    return runs, arm_names


def identity_of(config: Config, traits: Traits | None = None) -> str:
    """The same for all configs that train the same run."""
    return checksum(config.deciding_settings(traits))


def _notes_on_idle_keys(
    axes: Sequence[Axis], runs: Mapping[str, Config], overrides: Mapping[str, Any], shared: Mapping[str, Any]
) -> tuple[str, ...]:
    read = {key for config in runs.values() for key in KEYS.keys() - config.unread_keys()}
    varied = (
        key for axis in axes if len(axis) > 1 for point in axis for key in point if key not in (*overrides, _ARM_NAME)
    )
    notes = []
    stated = (
        key for key in map(canonical_key, {**shared, **overrides}) if key in KEYS and KEYS[key].role.changes_result
    )
    for key in dict.fromkeys([*map(key_of, varied), *stated]):
        if not KEYS[key].role.changes_result:
            notes.append(f"Runs that differ only in {key} train alike, so they run once, with its first value.")
        elif key not in read:
            notes.append(f"{key} has no effect on any of these runs. It is read only where {read_where(KEYS[key])}.")
    return tuple(notes)


def _axis(file: Path, name: str, values: Any) -> Axis:
    """Values of one key, or tables that each set several keys together."""
    if not isinstance(values, list) or not values:
        raise InputError(f"{file}: the axis {name} must be a list with at least one value, such as {name} = [1, 2].")
    if all(isinstance(value, dict) for value in values):
        points = [canonical_table(value, file) for value in values]
    elif key_of(name) in FIELDS:
        points = [{name: value} for value in values]
    else:
        raise InputError(f"{file}: the axis {name!r} is not a config key.{did_you_mean(name, FIELDS)}")
    if taken := [key for point in points for key in point if key in _SET_BY_THE_STUDY]:
        raise InputError(f"{file}: {taken[0]} cannot be an axis. The sweep sets it.")
    return [resolve_paths(point, file.parent) for point in points]


def _resolved(values: dict[str, Any]) -> Config:
    values = {key: value for key, value in values.items() if key not in _SET_BY_THE_STUDY}
    if matched := _MATCHED.fullmatch(str(values.get("clients-per-round")).strip()):
        graph = _settled({**values, "clients-per-round": 0, "topology": matched[2], "topology-data": ""})
        count = int(matched[1]) * matched_clients(topology_of(graph), graph.num_clients)
        values["clients-per-round"] = min(count, graph.num_clients)
    config = _settled(values)
    if plugin_specs(config):  # the user's code may read any key, though it has not said so
        has_server = "server-optimizer" not in config.unread_keys()
        return (
            config if has_server else config.replace(server_optimizer=Config().server_optimizer, server_learning_rate=0)
        )
    return config.replace(**{key: KEYS[key].default for key in config.unread_keys()})


def _settled(values: Mapping[str, Any]) -> Config:
    """Each run chooses for itself. One whose data cannot be read is refused later, while the others go ahead."""
    config = Config.parse(values)
    with suppress(InputError):
        return settle(config)
    return config


def _name(config: Config, varied: list[str]) -> str:
    values, unread, parts = config.to_dict(), config.unread_keys(), []
    for key in dict.fromkeys(key_of(canonical_key(name)) for name in varied):
        if key not in unread and KEYS[key].role.changes_result and values[key] != "":
            parts.append(Path(str(values[key])).name if KEYS[key].names_itself else f"{key}-{values[key]}")
    return re.sub(r"[^\w.-]+", "-", "_".join(parts).lower(), flags=re.ASCII).strip(".-")[:150] or "run"
