"""A study's axes, and the named configs that they stand for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, product
from typing import Any

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.config.files import overlay
from fedflower.report.groups import bucket
from fedflower.report.tuning import Tuning
from fedflower.studies.run_configs import DistinctRuns, config_of, identity_of, name_of
from fedflower.studies.tuning import FIRST_TUNING_SEED, Choices, Search, candidates_among

MAX_RUNS = 2000
ARM_NAME, TUNE = "name", "tune"

Axis = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Study:
    title: str
    runs: dict[str, Config]
    notes: tuple[str, ...] = ()
    arm_names: Mapping[str, str] = field(default_factory=dict)
    """By a run's identity, what reports call it."""
    baseline: str = ""
    searches: Sequence[Search] = ()
    """The arms that have yet to be tuned. Their runs join `runs` when their trials have ended."""
    trials: dict[str, Config] = field(default_factory=dict)
    tunings: Sequence[Tuning] = ()
    """What the arms that have been tuned chose."""


def expand(
    title: str,
    fixed: Mapping[str, Any],
    axes: Sequence[Axis],
    overrides: Mapping[str, Any] | None = None,
    tune: Choices | None = None,
) -> Study:
    """A run for every combination, the last axis changing fastest. Combinations that mean the same run merge.

    A key of `tune` is tuned for each arm, unless the arm or `overrides` give it a value.
    """
    _check_size(math.prod(map(len, axes)))
    cells = [_Cell.of(combination, fixed, overrides or {}, tune or {}) for combination in product(*axes)]
    arms = bucket(cells, lambda cell: repr((cell.name, cell.arm, cell.choices)))
    _check_size(len(cells) + sum(math.prod(map(len, same[0].choices.values())) for same in arms if same[0].choices))
    used = {cell.config.seed for cell in cells}
    seed = next(seed for seed in count(FIRST_TUNING_SEED) if seed not in used)
    searches, trials, tuned = dict[frozenset[str], Search](), DistinctRuns(), set[_Cell]()
    for same in (same for same in arms if same[0].choices):
        first, seeds = same[0], tuple(dict.fromkeys(cell.config.seed for cell in same))
        candidates = candidates_among(first.choices, first.settings, first.arm, seed)
        if len(candidates) > 1:
            search = Search(first.name, first.settings, first.arm, seeds, candidates)
            names = frozenset(trials.add(candidate.trial, search.name_of(candidate)) for candidate in candidates)
            search = searches.setdefault(names, search)
            searches[names] = replace(search, seeds=tuple(dict.fromkeys((*search.seeds, *seeds))))
            tuned.update(same)
    runs, arm_names = DistinctRuns(), dict[str, str]()
    for cell in (cell for cell in cells if cell not in tuned):
        runs.add(cell.config, name_of(cell.config, cell.varied))
        if cell.name:
            arm_names.setdefault(identity_of(cell.config), cell.name)
    return Study(title, runs.configs, arm_names=arm_names, searches=list(searches.values()), trials=trials.configs)


@dataclass(frozen=True, eq=False)
class _Cell:
    """One combination of the axes."""

    name: str
    varied: dict[str, Any]
    settings: dict[str, Any]
    choices: Choices

    @classmethod
    def of(cls, points: Axis, fixed: Mapping[str, Any], overrides: Mapping[str, Any], tune: Choices) -> "_Cell":
        varied = {key: value for point in points for key, value in point.items() if key not in (ARM_NAME, TUNE)}
        name = ", ".join(" ".join(str(point[ARM_NAME]).split()) for point in points if ARM_NAME in point)
        listed = {**tune, **{key: values for point in points for key, values in point.get(TUNE, {}).items()}}
        choices = {key: values for key, values in listed.items() if key not in (*varied, *overrides)}
        return cls(name, varied, overlay(overlay(fixed, varied), overrides), choices)

    @property
    def arm(self) -> dict[str, Any]:
        return {key: self.settings[key] for key in self.varied if key != "seed"}

    @cached_property
    def config(self) -> Config:
        """With the first of each key's choices."""
        first = {key: values[0] for key, values in self.choices.items()}
        return config_of(self.settings | first, self.varied | first)


def _check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"The grid has {runs:,} runs, and the limit is {MAX_RUNS:,}. Split it into several sweeps.")
