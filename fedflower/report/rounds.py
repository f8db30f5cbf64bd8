"""The raw numbers behind the curves: a row for each round of each run that counts."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fedflower.report.checks import NUMERIC_METRICS
from fedflower.report.digest import Digest
from fedflower.report.groups import Group
from fedflower.report.table import as_text

if TYPE_CHECKING:
    from pandas import DataFrame

_NAMING = ("run", "setting", "seed", "round")


def rounds_csv(groups: Sequence[Group]) -> bytes:
    names, content = _metric_names(groups), io.BytesIO()
    text = io.TextIOWrapper(content, "utf-8", errors="replace", newline="", write_through=True)
    writer = csv.writer(text)
    writer.writerow(map(as_text, (*_NAMING, *names)))
    for label, run in _labelled(groups):
        columns = (map(_cell, run.column(name).tolist()) for name in ("round", *names))
        naming = (as_text(run.path.name), as_text(label), run.config.seed)
        writer.writerows((*naming, *values) for values in zip(*columns, strict=True))
    return content.getvalue()


def rounds_frame(groups: Sequence[Group]) -> "DataFrame":
    from pandas import DataFrame, concat

    names = _metric_names(groups)
    frames = (
        DataFrame(
            dict(zip(_NAMING, (run.path.name, label, run.config.seed, range(1, run.rounds_done + 1)), strict=True))
            | {name: run.column(name) for name in names}
        )
        for label, run in _labelled(groups)
    )
    return concat(frames, ignore_index=True)


def _labelled(groups: Sequence[Group]) -> Iterator[tuple[str, Digest]]:
    return ((group.label, run) for group in groups for run in group.runs)


def _metric_names(groups: Sequence[Group]) -> list[str]:
    """The usual fields come first, and then any others, such as a user's own."""
    others = {name for _, run in _labelled(groups) for name in run.columns}
    return [*NUMERIC_METRICS, *sorted(others - {*NUMERIC_METRICS, *_NAMING})]


def _cell(value: float) -> float | None:
    return None if math.isnan(value) else int(value) if value.is_integer() else value
