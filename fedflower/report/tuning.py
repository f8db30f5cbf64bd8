"""What each arm of a study tried, as study.json holds it and as a report shows it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from fedflower.base.errors import InputError
from fedflower.config import Scalar
from fedflower.report.settings import show_setting
from fedflower.report.table import Column, Table, percent

TUNING_FOLDER = "tuning"


class Trial(BaseModel):
    name: str
    values: dict[str, Scalar]
    score: float | None = None
    """On the validation images. A trial that diverged has none."""
    loss: float | None = None


class Tuning(BaseModel):
    """One arm's trials."""

    seed: int
    metric: str
    trials: list[Trial]
    chosen: dict[str, Scalar]
    edges: dict[str, str] = {}
    """The keys whose best value is the `lowest` or the `highest` that was tried."""
    runs: list[str] = []
    alike: list[str] = []
    """The names of the arms that its choice has made one and the same, if there are several."""


def read_tunings(study: Mapping[str, Any], file: Path) -> list[Tuning]:
    try:
        return TypeAdapter(list[Tuning]).validate_python(study.get("tuning", []))
    except ValidationError:
        raise InputError(f"{file} is damaged. The command that ran the study writes it again.") from None


def tuning_notes(tunings: Sequence[tuple[str, Tuning]]) -> Iterator[str]:
    for label, tuning in tunings:
        if all(trial.score is None for trial in tuning.trials):
            yield f"{label} diverged with every value that it tried, and ran with the first. Add gentler ones."
        if tuning.alike:
            yield f"Once tuned, {' and '.join(tuning.alike)} have the same settings, so they share the row {label}."
        for key, edge in tuning.edges.items():
            yield (
                f"{label}: the best {key}, {show_setting(tuning.chosen[key])}, is the {edge} that was tried. "
                f"Add a {edge.removesuffix('st')}r one, which may do better."
            )


def tuning_table(tunings: Sequence[tuple[str, Tuning]]) -> Table:
    """`tunings` has each arm's label beside its trials."""
    keys = list(dict.fromkeys(key for _, tuning in tunings for key in tuning.trials[0].values))
    columns = [
        Column("Setting", "setting"),
        *map(key_column, keys),
        Column("Validation score, %", "validation_score", percent),
        Column("Validation loss", "validation_loss", "{:.4g}".format),
        Column("Outcome", "outcome"),
        Column("Seed", "seed", csv_only=True),
        Column("Run", "run", csv_only=True),
    ]
    rows = [
        (label, *map(trial.values.get, keys), trial.score, trial.loss, _outcome(trial, tuning), tuning.seed, trial.name)
        for label, tuning in tunings
        for trial in tuning.trials
    ]
    metrics = " or ".join(dict.fromkeys(tuning.metric.replace("_", " ") for _, tuning in tunings if tuning.metric))
    caption = (
        "Every value that was tried, with one seed that the study's runs do not use. "
        f"The best {metrics or 'score'} on the validation images wins, and among equals the lowest loss."
    )
    return Table(columns, rows, caption)


def key_column(key: str, csv_only: bool = False) -> Column:
    return Column(key, key.replace("-", "_"), show_setting, csv_only)


def _outcome(trial: Trial, tuning: Tuning) -> str | None:
    if trial.score is None:
        return "diverged"
    return "chosen" + ", at the edge" * bool(tuning.edges) if trial.values == tuning.chosen else None
