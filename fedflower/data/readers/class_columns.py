"""Tables with a column per class, in which a 1 marks each row's class."""

from collections.abc import Sequence
from dataclasses import replace

from fedflower.base.errors import InputError
from fedflower.data.readers.sheets import Sheet

_MARKS = dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "x"), True) | dict.fromkeys(
    ("", "0", "0.0", "0,0", "false", "no"), False
)


def is_binary(sheet: Sheet, column: str) -> bool:
    return all(cell.lower() in _MARKS for cell in set(sheet.values(column)))


def marked_columns(sheet: Sheet, columns: Sequence[str]) -> list[list[str]]:
    """For each row, those of the columns in which it has a 1."""
    marked: list[list[str]] = [[] for _ in range(sheet.length)]
    for column in columns:
        for row, cell in enumerate(sheet.values(column)):
            if cell.lower() not in _MARKS:
                raise InputError(f"{sheet.describe(row)} has {cell!r} for the class {column!r}. Write 1 or 0.")
            if _MARKS[cell.lower()]:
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
