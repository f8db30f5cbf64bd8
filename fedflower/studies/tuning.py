"""Tuning: each arm of a study tries values on validation images, and its best then runs on the study's seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from fedflower.base.errors import InputError
from fedflower.config import FIELDS, KEYS, Config, Scalar, keys_where
from fedflower.config.hints import key_hint
from fedflower.config.options import key_of
from fedflower.report.digest import has_diverged
from fedflower.report.method_names import NAMED_BY_METHOD
from fedflower.report.tuning import Trial, Tuning
from fedflower.runs.reader import Run
from fedflower.studies.run_configs import config_of, identity_of, name_of

FIRST_TUNING_SEED = 1000
_VALIDATION_SHARE = 0.1
_TUNABLE = keys_where(
    lambda key: (
        (key.owner in ("training", "optimizer", "rule", "strategy", "exchange") or key.name == "dp-clip")
        and key.name not in (*NAMED_BY_METHOD, "fraction-train")
    )
)

Choices = Mapping[str, Sequence[Any]]
"""For each key that is tuned, the values to try."""


@dataclass(frozen=True)
class Candidate:
    values: Mapping[str, Any]
    trial: Config


@dataclass(frozen=True)
class Search:
    """One arm: all that a study's axes set, apart from the seed."""

    name: str
    settings: Mapping[str, Any]
    varied: Mapping[str, Any]
    seeds: Sequence[int]
    candidates: Sequence[Candidate]

    @property
    def tuned_keys(self) -> list[str]:
        """The optimizer is among them where `auto` lets it follow the learning rate."""
        keys = dict.fromkeys([*self.candidates[0].values, "optimizer"])
        return [key for key in keys if len({_value(each, key) for each in self.candidates}) > 1]

    def name_of(self, candidate: Candidate) -> str:
        return name_of(candidate.trial, [*self.varied, *candidate.values])

    def runs_of(self, candidate: Candidate) -> dict[str, Config]:
        values = {**self.varied, **candidate.values}
        return {
            f"{self.name_of(candidate)}_seed-{seed}": config_of({**self.settings, **values, "seed": seed}, values)
            for seed in self.seeds
        }

    def choose(self, runs: Sequence[Run]) -> tuple[Candidate, Tuning]:
        """`runs` are the candidates' trials, all finished or diverged. No score on the test images is read."""
        keys, trials, metric = self.tuned_keys, [], ""
        for candidate, run in zip(self.candidates, runs, strict=True):
            trial = Trial(name=run.path.name, values={key: _value(candidate, key) for key in keys})
            if not has_diverged(run) and run.best_round:  # there is none where the loss was never finite
                line = run.metrics[run.best_round - 1]
                metric = line["selected_by"]
                trial.score = line["validation_accuracy" if metric == "loss" else f"validation_{metric}"]
                trial.loss = line["validation_loss"]
            trials.append(trial)

        def rank(index: int) -> tuple[float, float]:
            score, loss = trials[index].score, trials[index].loss
            return (math.inf, 0) if score is None or loss is None else (0 if metric == "loss" else -score, loss)

        best = min(range(len(trials)), key=rank)
        chosen = trials[best].values
        edges = {key: edge for key in keys if metric and (edge := _edge(key, chosen[key], trials))}
        tuning = Tuning(seed=runs[0].config.seed, metric=metric, trials=trials, chosen=chosen, edges=edges)
        return self.candidates[best], tuning


def candidates_among(
    choices: Choices, settings: Mapping[str, Any], arm: Mapping[str, Any], seed: int
) -> list[Candidate]:
    """Values of a key that the arm does not read make no further candidates."""
    as_trial: dict[str, Any] = {"seed": seed, "keep-checkpoint": False, "keep-rounds": ""}
    if not Config.parse({"validation-share": settings.get("validation-share", 0)}).validation_share:
        # The arm will be judged by its last model, and so is a trial.
        as_trial |= {"validation-share": _VALIDATION_SHARE, "eval-every": 0, "eval-last": 0}
    candidates: dict[str, Candidate] = {}
    for combination in product(*choices.values()):
        values = dict(zip(choices, combination, strict=True))
        trial = config_of({**settings, **values, **as_trial}, {**arm, **values})
        candidates.setdefault(identity_of(trial), Candidate(values, trial))
    return list(candidates.values())


def check_choices(choices: Mapping[str, Any], where: str) -> None:
    for name, values in choices.items():
        if key_of(name) not in KEYS:
            raise InputError(f"{where}: {name!r} cannot be tuned, since it is not a config key.{key_hint(name)}")
        if key_of(name) not in _TUNABLE:
            raise InputError(
                f"{where}: {name} cannot be tuned, since it sets the task, the method or the scoring. Make it an axis. "
                "Tuning is for keys such as learning-rate, local-epochs and a method's own options."
            )
        if not isinstance(values, list) or not values or any(isinstance(value, list | dict) for value in values):
            raise InputError(f"{where}: to tune {name}, list the values to try, such as {name} = [0.03, 0.1, 0.3].")


def _value(candidate: Candidate, key: str) -> Scalar:
    """As the run has it, and not as it was typed."""
    value: Scalar = getattr(candidate.trial, key.replace("-", "_")) if key in KEYS else candidate.values[key]
    return value


def _edge(key: str, best: Scalar, trials: Sequence[Trial]) -> str:
    """A value beyond which the key has none is no edge."""
    tried: list[Any] = [trial.values[key] for trial in trials]
    if any(type(value) not in (int, float) for value in tried):
        return ""
    limits = [
        getattr(rule, end, None) for rule in (FIELDS[key].metadata if key in FIELDS else ()) for end in ("ge", "le")
    ]
    if best in (0, *limits):
        return ""
    return "lowest" if best == min(tried) else "highest" if best == max(tried) else ""
