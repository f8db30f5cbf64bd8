"""Read a sweep: a TOML file, or a mapping with the same content."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedflower.base.errors import InputError, did_you_mean
from fedflower.config import FIELDS, KEYS, canonical_key
from fedflower.config.files import canonical_table, find_file, preset_folder, read_toml, read_values, resolve_paths
from fedflower.config.hints import key_hint
from fedflower.config.options import key_of
from fedflower.config.reference import read_where
from fedflower.studies.expansion import ARM_NAME, TUNE, Axis, Study, expand
from fedflower.studies.run_configs import SET_BY_THE_STUDY
from fedflower.studies.tuning import Choices, check_choices


def read_sweep(source: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Study:
    """`overrides` win over the file, its axes and its tuning included."""
    if isinstance(source, Mapping):
        file, folder = Path("The sweep"), Path.cwd()
        content = {"title": "Sweep", **canonical_table(source, file)}
    else:
        file = find_file(source, preset_folder() / "sweeps")
        content, folder = canonical_table(read_toml(file), file), file.parent
    title, base, axes = content.pop("title", file.stem), content.pop("base", None), content.pop("axes", None)
    baseline, tune = " ".join(str(content.pop("baseline", "")).split()), _choices(content.pop(TUNE, {}), file)
    if strays := [key for key, value in content.items() if isinstance(value, dict)]:
        raise InputError(f"{file} has the table [{strays[0]}]. A sweep file has config keys, then [axes] and [tune].")
    if not isinstance(axes, dict) or not axes:
        raise InputError(f"{file} needs an [axes] table with at least one list, such as seed = [0, 1, 2].")
    if base is not None and (folder / str(base)).is_file():
        base = folder / str(base)
    fixed = {**read_values(None if base is None else str(base)), **resolve_paths(content, folder)}
    axes = canonical_table(axes, file)
    if both := [key for key in tune if key in axes]:
        raise InputError(f"{file} has {both[0]} both as an axis and under [tune]. Keep one.")
    lists = [_axis(file, folder, name, values) for name, values in axes.items()]
    if sum(any(ARM_NAME in point for point in axis) for axis in lists) > 1:
        raise InputError(f"{file} has names on two axes. Name the arms of one, and the report labels the others.")
    study = expand(str(title), fixed, lists, overrides, tune)
    arms = {name.casefold(): name for name in (*study.arm_names.values(), *(each.name for each in study.searches))}
    if baseline and baseline.casefold() not in arms:
        raise InputError(
            f"{file}: baseline = {baseline!r} must be the name of an arm, as in {{ name = {baseline!r}, ... }}."
            + did_you_mean(baseline, list(arms.values()))
        )
    notes = _notes_on_idle_keys(lists, study, overrides or {}, {**content, **tune})
    return replace(study, notes=notes, baseline=arms.get(baseline.casefold(), ""))


def _notes_on_idle_keys(
    axes: Sequence[Axis], study: Study, overrides: Mapping[str, Any], shared: Mapping[str, Any]
) -> tuple[str, ...]:
    read = {key for config in (study.runs | study.trials).values() for key in KEYS.keys() - config.unread_keys()}
    skipped = (*overrides, ARM_NAME, TUNE)
    varied = (key for axis in axes if len(axis) > 1 for point in axis for key in point if key not in skipped)
    named = (key_of(canonical_key(name)) for name in {**shared, **overrides})
    stated = (key for key in named if key in KEYS and KEYS[key].role.changes_result)
    notes = []
    for key in dict.fromkeys([*map(key_of, varied), *stated]):
        if not KEYS[key].role.changes_result:
            notes.append(f"Runs that differ only in {key} train alike, so they run once, with its first value.")
        elif key not in read:
            notes.append(f"{key} has no effect on any of these runs. It is read only where {read_where(KEYS[key])}.")
    return tuple(notes)


def _axis(file: Path, folder: Path, name: str, values: Any) -> Axis:
    """Values of one key, or tables that each set several keys together."""
    if not isinstance(values, list) or not values:
        raise InputError(f"{file}: the axis {name} must be a list with at least one value, such as {name} = [1, 2].")
    if all(isinstance(value, dict) for value in values):
        points = [canonical_table(value, file) for value in values]
    elif key_of(name) in FIELDS:
        points = [{name: value} for value in values]
    else:
        raise InputError(f"{file}: the axis {name!r} is not a config key.{key_hint(name)}")
    if taken := [key for point in points for key in point if key in SET_BY_THE_STUDY]:
        raise InputError(f"{file}: {taken[0]} cannot be an axis. The sweep sets it.")
    return [resolve_paths(point, folder) | {TUNE: _choices(point.get(TUNE, {}), file)} for point in points]


def _choices(table: Any, file: Path) -> Choices:
    if not isinstance(table, dict):
        raise InputError(f"{file}: tune must be a table of lists, such as [tune] and then learning-rate = [0.03, 0.1].")
    check_choices(choices := canonical_table(table, file), str(file))
    return choices
