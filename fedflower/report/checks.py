"""Refuse runs that are damaged, or that cannot be set side by side."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

from fedflower.base.errors import InputError
from fedflower.config import keys_where
from fedflower.report.method_names import study_file
from fedflower.runs.reader import Run

NUMERIC_METRICS = (
    "seconds", "train_loss", "test_loss", "test_accuracy", "personalised_accuracy", "generalization_gap",
    "consensus_distance", "images_trained", "bytes_per_client", "bytes_busiest_client", "bytes_server", "bytes_total",
    "bytes_relayed", "bytes_uploaded", "majority_accuracy", "balanced_accuracy", "macro_f1", "validation_loss",
    "validation_accuracy", "validation_balanced_accuracy", "simulated_seconds", "simulated_seconds_direct", "epsilon",
)  # fmt: skip
_DATA_KEYS = keys_where(lambda key: key.owner == "data" or key.reads_data)

AnyRun = TypeVar("AnyRun", bound=Run)


def check_metrics(run: Run) -> None:
    file = run.path / "metrics.jsonl"
    for number, line in enumerate(run.metrics, start=1):
        if line["round"] != number:
            raise InputError(f"{file}, line {number}, is damaged: it holds round {line['round']!r}.")
        for name in NUMERIC_METRICS:
            value = line.get(name)
            if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
                raise InputError(f"{file}, line {number}, is damaged: {name} = {value!r} is not a number.")
    if run.status == "finished" and len(run.metrics) != run.last_round:
        raise InputError(
            f"{file} is damaged: it has {len(run.metrics)} whole lines, "
            f"but the run finished {run.last_round} rounds. Run it again, or leave it out."
        )


def check_same_data(runs: Sequence[Run]) -> None:
    """One sweep may have the data as an axis. The labels then name it, and no mean or verdict crosses it."""
    studies = {study_file(run) for run in runs}
    may_vary = len(studies) == 1 and None not in studies
    firsts: dict[object, Run] = {}
    for second in runs:
        values = second.config.to_dict()
        first = firsts.setdefault(may_vary and tuple(values[key] for key in _DATA_KEYS), second)
        if first.info.get("classes") != second.info.get("classes"):
            difference = "have different classes"
        elif _fingerprint(first) != _fingerprint(second):
            difference = "used different data (their fingerprints differ)"
        else:
            continue
        raise InputError(f"Cannot compare {first.path} with {second.path}: they {difference}. Report them apart.")


def check_distinct_seeds(repeats: Sequence[Run]) -> None:
    for first, second in pairwise(sorted(repeats, key=lambda run: run.config.seed)):
        if first.config.seed == second.config.seed:
            raise InputError(
                f"{first.path} and {second.path} have the same settings and the same seed, {first.config.seed}, "
                "so one result would count twice. Leave one out."
            )


def without_repeats(runs: Sequence[AnyRun]) -> list[AnyRun]:
    """A study may hold one run twice, under values of a key that had no effect on it. The first one counts."""
    firsts: dict[object, Run] = {}

    def is_repeat(run: Run) -> bool:
        first = firsts.setdefault((run.path.parent, *run.config.deciding_settings(run.traits).items()), run)
        return first.config != run.config and bool(study_file(run))

    return [run for run in runs if not is_repeat(run)]


def _fingerprint(run: Run) -> str | None:
    return (run.info.get("data") or {}).get("fingerprint")
