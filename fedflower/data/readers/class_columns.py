"""Tables with a column per class, in which a 1 marks each row's class."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from fedflower.base.errors import InputError
from fedflower.data import names
from fedflower.data.readers.sheets import Sheet

_WORDS = {"true": True, "yes": True, "x": True, "": False, "false": False, "no": False}
_MOSTLY = 0.9


def is_binary(sheet: Sheet, column: str) -> bool:
    """A few other cells among many marks are mistakes, which `marked_columns` names."""
    counts = Counter(sheet.values(column))
    marks = {cell: count for cell, count in counts.items() if _mark(cell) is not None}
    is_label = bool(names.usual_column([column], names.LABEL_COLUMNS))
    return len(marks) == len(counts) or (not is_label and sum(marks.values()) - counts[""] >= _MOSTLY * sheet.length)


@lru_cache(maxsize=256)
def _mark(cell: str) -> bool | None:
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    return _WORDS.get(cell.lower())


def marked_columns(sheet: Sheet, columns: Sequence[str]) -> list[list[str]]:
    """For each row, those of the columns in which it has a 1."""
    marked: list[list[str]] = [[] for _ in range(sheet.length)]
    for column in columns:
        for row, cell in enumerate(sheet.values(column)):
            if (mark := _mark(cell)) is None:
                raise InputError(f"{sheet.describe(row)} has {cell!r} for the class {column!r}. Write 1 or 0.")
            if mark:
                marked[row].append(column)
    return marked


def with_label_column(sheet: Sheet, classes: Sequence[str], label: str) -> Sheet:
    """The sheet with one column `label` in place of the `classes`. A row without a 1 has no label."""
    labels = []
    for row, marked in enumerate(marked_columns(sheet, [name for name in classes if name in sheet.columns])):
        if len(marked) > 1:
            raise InputError(
                f"{sheet.describe(row)} has several labels, {marked[0]!r} and {marked[1]!r}, and an image can have "
                "only one. Keep one, or set label-column to a single column, to tell that class from the rest."
            )
        labels.append(marked[0] if marked else "")
    columns = [label, *(name for name in sheet.columns if name not in classes and name != label)]
    return replace(sheet, columns=columns, values=lambda name: labels if name == label else sheet.values(name))
