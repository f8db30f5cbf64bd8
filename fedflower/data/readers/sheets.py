"""A table of any format, as columns of text."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from fedflower.base.errors import InputError
from fedflower.data import names
from fedflower.data.account import Account
from fedflower.data.names import TRAIN, column_key, listed

# A column with one of these names holds that role, whatever other columns the table has.
_PLAIN_NAMES = ("label", "labels", "client", "clientid", "split")


@dataclass(frozen=True)
class Sheet:
    """One table. A source may have several, such as one for each split."""

    name: str
    length: int
    columns: Sequence[str]
    values: Callable[[str], Sequence[str]]
    """A column's cells as text, which is empty where a cell is."""
    describe: Callable[[int], str]
    split: str = TRAIN
    """What its name says."""
    doubt: str = ""
    """The refusal to give if only its name says the split."""
    unnamed: Collection[str] = ()
    """The columns that have no header, and go by their number."""
    declared: Collection[str] = ()
    """The columns that list their classes."""


def training_sheet(sheets: Sequence[Sheet]) -> Sheet:
    return next((sheet for sheet in sheets if sheet.split == TRAIN), sheets[0])


def joined(sheets: Sequence[Sheet], column: str) -> list[str]:
    return [cell for sheet in sheets for cell in cells_of(sheet, column) or [""] * sheet.length]


def cells_of(sheet: Sheet, column: str | None) -> Sequence[str]:
    if column and column not in sheet.columns:
        column = names.usual_column(sheet.columns, [column_key(column)])
    return sheet.values(column) if column else ()


def as_text(value: object) -> str:
    if isinstance(value, float):  # whole numbers become floats in a pandas column with gaps
        return "" if math.isnan(value) else str(int(value) if value.is_integer() else value)
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip()
    return "" if value is None else str(value).strip()


def one_of(
    found: Sequence[str], agree: Callable[[str, str], bool], role: str, sheet: Sheet, account: Account
) -> str | None:
    """The first of the columns that may hold a role, if the others say the same or its name leaves no doubt."""
    if rivals := [name for name in found[1:] if not agree(found[0], name)]:
        if column_key(found[0]) not in set(_PLAIN_NAMES) - set(map(column_key, rivals)):
            raise InputError(
                f"In {sheet.name}, the columns {found[0]!r} and {rivals[0]!r} differ, and either may hold the {role}. "
                f"Set {role}-column to one."
            )
        account.notes.append(f"The {role} is read from {found[0]!r}, not from {listed(rivals)}; {role}-column decides.")
    return found[0] if found else None
