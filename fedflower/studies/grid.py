"""A sweep file, and the named configs that it stands for."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from fedflower.base.errors import InputError, did_you_mean
from fedflower.config import FIELDS, Config, canonical_key
from fedflower.config.files import (
    canonical_table,
    find_file,
    overlay,
    preset_folder,
    read_toml,
    read_values,
    resolve_paths,
)
from fedflower.experiment.graphs import topology_of
from fedflower.runs.checkpoint import checksum
from fedflower.theory import matched_clients

MAX_RUNS = 2000
_MATCHED = re.compile(r"(\d+)\s*x\s+(.+)", re.IGNORECASE)
_TOPOLOGY_KEYS = ("topology", "topology-degree", "topology-rewiring", "topology-data", "gossip-steps")
_SAMPLING_KEYS = ("fraction-train", "clients-per-round", "weighting")
_SET_BY_THE_STUDY = ("output-dir", "resume", "resume-rounds", "queue")

Axis = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Study:
    title: str
    runs: dict[str, Config]


def read_sweep(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Study:
    """`overrides` win over the file, its axes included."""
    file = find_file(source, preset_folder() / "sweeps")
    content = canonical_table(read_toml(file), file)
    title, base, axes = content.pop("title", file.stem), content.pop("base", None), content.pop("axes", None)
    if strays := [key for key, value in content.items() if isinstance(value, dict)]:
        raise InputError(f"{file} has the table [{strays[0]}]. A sweep file has config keys, then one table: [axes].")
    if not isinstance(axes, dict) or not axes:
        raise InputError(f"{file} needs an [axes] table with at least one list, such as seed = [0, 1, 2].")
    if base is not None and (file.parent / str(base)).is_file():
        base = file.parent / str(base)
    fixed = {**read_values(None if base is None else str(base)), **resolve_paths(content, file.parent)}
    lists = [_axis(file, name, values) for name, values in canonical_table(axes, file).items()]
    return Study(str(title), expand(fixed, lists, overrides))


def expand(
    fixed: Mapping[str, Any], axes: Sequence[Axis], overrides: Mapping[str, Any] | None = None
) -> dict[str, Config]:
    """A config for every combination, the last axis changing fastest. Combinations that mean the same run merge."""
    if (count := math.prod(map(len, axes))) > MAX_RUNS:
        raise InputError(f"The grid has {count:,} runs, and the limit is {MAX_RUNS:,}. Split it into several sweeps.")
    names: dict[Config, str] = {}
    for combination in product(*axes):
        varied = {key: value for point in combination for key, value in point.items()}
        try:
            config = _resolved(overlay(overlay(fixed, varied), overrides or {}))
        except InputError as error:
            raise InputError(
                f"In the run with {', '.join(f'{k} = {v!r}' for k, v in varied.items())}: {error}"
            ) from None
        if config not in names:
            name = _name(config, list(varied))
            names[config] = f"{name}_{checksum(config.to_dict())[:8]}" if name in names.values() else name
    return {name: config for config, name in names.items()}


def _axis(file: Path, name: str, values: Any) -> Axis:
    """Values of one key, or tables that each set several keys together."""
    if not isinstance(values, list) or not values:
        raise InputError(f"{file}: the axis {name} must be a list with at least one value, such as {name} = [1, 2].")
    if all(isinstance(value, dict) for value in values):
        points = [canonical_table(value, file) for value in values]
    elif name in FIELDS:
        points = [{name: value} for value in values]
    else:
        raise InputError(f"{file}: the axis {name!r} is not a config key.{did_you_mean(name, FIELDS)}")
    if taken := [key for point in points for key in point if key in _SET_BY_THE_STUDY]:
        raise InputError(f"{file}: {taken[0]} cannot be an axis. The sweep sets it.")
    return [resolve_paths(point, file.parent) for point in points]


def _resolved(values: dict[str, Any]) -> Config:
    values = {key: value for key, value in values.items() if key not in _SET_BY_THE_STUDY}
    if matched := _MATCHED.fullmatch(str(values.get("clients-per-round")).strip()):
        graph = Config.parse({**values, "clients-per-round": 0, "topology": matched[2], "topology-data": ""})
        count = int(matched[1]) * matched_clients(topology_of(graph), graph.num_clients)
        values["clients-per-round"] = min(count, graph.num_clients)
    config = Config.parse(values)
    return Config.parse({key: value for key, value in config.to_dict().items() if key not in _idle_keys(config)})


def _idle_keys(config: Config) -> tuple[str, ...]:
    """Those that the config's strategy never reads."""
    if config.strategy == "gossip":
        return _SAMPLING_KEYS
    return _TOPOLOGY_KEYS + (_SAMPLING_KEYS if config.strategy == "cyclic" else ())


def _name(config: Config, varied: list[str]) -> str:
    values, parts = config.to_dict(), []
    for key in map(canonical_key, varied):
        if key not in _idle_keys(config) and values[key] != "":
            value = values[key]
            speaks_for_itself = key in ("strategy", "topology", "model", "local-rule", "partition", "dataset")
            parts.append(Path(str(value)).name if speaks_for_itself else f"{key}-{value}")
    return re.sub(r"[^\w.-]+", "-", "_".join(parts).lower(), flags=re.ASCII).strip(".-")[:150] or "run"
