"""Which column of a table holds the label, the split and the client, for label tables, Parquet and the Hub alike."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.config.keys.data import NONE
from fedflower.data import names
from fedflower.data.account import Account
from fedflower.data.names import TEST, TRAIN, column_key, listed

_ROW_NUMBER = re.compile(r"|index|idx|id|no\.?|nr\.?|row|rowid|level0|unnamed:\d+(\.\d+)?|indexlevel\d|imageid")
_FLAG = re.compile(r"(is|in|for)?(train|training|test|testing|val|valid|validation)(set|image|img|data)?")
_TRUTH = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
# A column with one of these names holds that role, whatever other columns the table has.
_PLAIN_NAMES = ("label", "labels", "client", "clientid", "split")
_MANY_ROWS = 10


class NoOwnersError(InputError):
    """No column names the rows' clients."""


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


class Cells(NamedTuple):
    """Each row's values, over all sheets."""

    labels: list[str]
    splits: list[str]
    clients: list[str] | None
    places: dict[str, list[str]]
    label_column: str
    split_column: str | None


def read_columns(sheets: Sequence[Sheet], image_column: str, account: Account, config: Config) -> Cells:
    main = training_sheet(sheets)
    columns = [name for name in main.columns if name != image_column]
    label, client = (
        names.named_column(key, chosen, columns) if chosen else None
        for key, chosen in (("label-column", config.label_column), ("client-column", _client_key(columns, config)))
    )
    split = _split_column(sheets, [name for name in columns if name not in (label, client)], account, config)
    free = [name for name in columns if name not in (label, client, split)]
    if image_column in main.unnamed and len(main.unnamed) == len(main.columns):
        label, client = _by_position(main, image_column, free, label, client, account)
    label = label or _label_column(main, free, account)
    if config.partition != "natural":
        client = None
    elif not (client := client or _usual(main, [name for name in free if name != label], "client", account)):
        raise NoOwnersError(
            f"partition = natural needs each row's client, and no column of {main.name} is named client. "
            f"Set client-column to one of {listed(columns)}, or choose another partition."
        )

    roles = {"images": image_column, "labels": label, "clients": client, "splits": split}
    for role, name in roles.items():
        if name:
            account.take(role, name if name in main.unnamed else f"column {name!r}")
    if unused := [name for name in columns if name not in roles.values()]:
        account.take("unused columns", listed(unused, limit=50))
    splits, places = _splits(sheets, split, config)
    return Cells(_joined(sheets, label), splits, _joined(sheets, client) if client else None, places, label, split)


def training_sheet(sheets: Sequence[Sheet]) -> Sheet:
    return next((sheet for sheet in sheets if sheet.split == TRAIN), sheets[0])


def is_row_number(sheet: Sheet, column: str) -> bool:
    """Whether it is the index that pandas, R or a spreadsheet adds."""
    if column not in sheet.unnamed:
        return bool(_ROW_NUMBER.fullmatch(column_key(column)))
    values = sheet.values(column)
    # Joined frames repeat their numbers, which shows only under a header.
    has_header = len(sheet.unnamed) < len(sheet.columns)
    return column == sheet.columns[0] and all(map(str.isdecimal, values)) and (has_header or _all_differ(values))


def _client_key(columns: Sequence[str], config: Config) -> str:
    """Without `natural` the key only keeps its column from being taken for the label, so the column may be absent."""
    is_needed = config.partition == "natural" or names.usual_column(columns, [column_key(config.client_column)])
    return config.client_column if is_needed else ""


def _joined(sheets: Sequence[Sheet], column: str) -> list[str]:
    return [cell for sheet in sheets for cell in _cells(sheet, column) or [""] * sheet.length]


def _cells(sheet: Sheet, column: str | None) -> Sequence[str]:
    if column and column not in sheet.columns:
        column = names.usual_column(sheet.columns, [column_key(column)])
    return sheet.values(column) if column else ()


def _all_differ(values: Sequence[str]) -> bool:
    return len(set(values)) == len(values)


def _usual(sheet: Sheet, columns: Sequence[str], role: str, account: Account) -> str | None:
    usual = names.LABEL_COLUMNS if role == "label" else names.CLIENT_COLUMNS
    found = [name for key in usual for name in columns if column_key(name) == key]

    def agree(first: str, second: str) -> bool:
        left, right = sheet.values(first), sheet.values(second)
        return len(set(zip(left, right, strict=True))) == len(set(left)) == len(set(right))

    return _one_of(found, agree, role, sheet, account)


def _one_of(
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


def _label_column(sheet: Sheet, free: Sequence[str], account: Account) -> str:
    if found := _usual(sheet, free, "label", account):
        return found
    fitting = [name for name in free if name in sheet.declared] or [
        name for name in free if column_key(name) not in names.CLIENT_COLUMNS and not is_row_number(sheet, name)
    ]
    fitting = [name for name in fitting if name not in sheet.unnamed] or fitting
    if len(free) == 1 and column_key(free[0]) == "id" and not _all_differ(sheet.values(free[0])):
        return free[0]  # of a person or an animal, say
    if len(fitting) == 1 and _can_be_label(sheet, fitting[0]):
        return fitting[0]
    if not free:
        raise InputError(f"{sheet.name} has no column left for the label. Add one, or set label-column.")
    raise InputError(
        f"Cannot tell which column of {sheet.name} holds the label. Set label-column to one of {listed(free)}."
    )


def _can_be_label(sheet: Sheet, column: str) -> bool:
    """A column in which no value recurs is an id or a measurement."""
    return column in sheet.declared or sheet.length < _MANY_ROWS or not _all_differ(sheet.values(column))


def _by_position(
    sheet: Sheet, image_column: str, free: Sequence[str], label: str | None, client: str | None, account: Account
) -> tuple[str | None, str | None]:
    """Without a header, the file is followed by the label and then the client."""
    rest = [name for name in free if not is_row_number(sheet, name)]
    if label:
        return label, client or (rest[0] if len(rest) == 1 else None)
    if not rest and sheet.length < 3:  # too few rows to tell numbered classes from an index
        rest = list(free)
    follows_file = all(sheet.columns.index(name) > sheet.columns.index(image_column) for name in rest)
    if rest and _can_be_label(sheet, rest[0]):
        if len(rest) == 1:
            return rest[0], client
        if len(rest) == 2 and follows_file and not client and _are_label_and_client(*map(sheet.values, rest)):
            account.notes.append(
                f"{sheet.name} has no header, so {rest[0]} is taken for the label. "
                f"Only partition = natural uses {rest[1]}, as the client."
            )
            return rest[0], rest[1]
    raise InputError(
        f"{sheet.name} has no header, and its columns are not file, label and client. "
        f"Add a header, or set label-column to one of {listed(free or sheet.columns)}."
    )


def _are_label_and_client(first: Sequence[str], second: Sequence[str]) -> bool:
    """A constant, such as a width, is no label. True and false name no client, and may be the split."""
    clients = {value.lower() for value in second}
    return clients != {"true", "false"} and (len(set(first)) > 1 or len(clients) == 1)


def _split_column(sheets: Sequence[Sheet], free: Sequence[str], account: Account, config: Config) -> str | None:
    if config.split_column:
        is_off = config.split_column.lower() == NONE
        return None if is_off else names.named_column("split-column", config.split_column, free)
    main = training_sheet(sheets)
    named_files = len({sheet.split for sheet in sheets}) > 1 and not any(sheet.doubt for sheet in sheets)
    usual = [name for key in names.SPLIT_COLUMNS for name in free if column_key(name) == key]
    others = [name for name in free if name not in usual and column_key(name) not in names.LABEL_COLUMNS]
    distinct = {name: set(_joined(sheets, name)) - {""} for name in usual + ([] if named_files else others)}
    found = [name for name in usual if any(map(names.splits_in, distinct[name]))]
    if named_files:
        others = []
    found += [name for name in others if _holds_splits(name, distinct[name], name in main.unnamed and len(free) > 1)]

    def agree(first: str, second: str) -> bool:
        return _split_values(first, main.values(first)) == _split_values(second, main.values(second))

    if found or named_files:
        return _one_of(found, agree, "split", main, account)
    for name, values in distinct.items():
        is_flag = _FLAG.fullmatch(column_key(name)) and _are_truth_values(values)
        if is_flag and column_key(name) == "valid" and len(free) == 1 and not config.label_column:
            continue  # the label
        if is_flag or (name in usual and len(values) > 1 and (column_key(name) == "split" or len(values) <= 3)):
            use = f"Set split-column = {name} to use it" if is_flag else "Write train, test or val there"
            raise InputError(
                f"In {main.name}, the column {name!r} holds {listed(sorted(values))}, which may be the split or "
                f"something else. {use}, or set split-column = none."
            )
    return None


def _holds_splits(column: str, values: Collection[str], one_is_enough: bool) -> bool:
    if re.match("is(train|test)", column_key(column)) and _FLAG.fullmatch(column_key(column)):
        return _are_truth_values(values)
    if len(values) > _MANY_ROWS:
        return False
    if len(values) == 1:
        return one_is_enough and names.split_named(*values) in (TRAIN, TEST)
    named = [splits for value in values if (splits := names.splits_in(value))]
    return 2 * len(named) > len(values) and len(set().union(*named)) > 1


def _are_truth_values(values: Collection[str]) -> bool:
    return {_TRUTH.get(value.lower()) for value in values} == {True, False}


def _split_values(column: str, values: Sequence[str]) -> list[str | None]:
    meaning = {value: value if names.says_unlabelled(value) else names.split_meant(value) for value in set(values)}
    if flag := _FLAG.fullmatch(column_key(column)):
        marked = names.split_named(flag[2])
        by_truth = {True: marked, False: TEST if marked == TRAIN else TRAIN}
        meaning |= {value: by_truth[_TRUTH[value.lower()]] for value in meaning if value.lower() in _TRUTH}
    return [meaning[value] for value in values]


def _splits(sheets: Sequence[Sheet], column: str | None, config: Config) -> tuple[list[str], dict[str, list[str]]]:
    splits: list[str] = []
    places: dict[str, list[str]] = defaultdict(list)
    for sheet in sheets:
        cells = _cells(sheet, column)
        if column is None or not any(cells):
            if sheet.doubt and names.split_meant(config.test_split) != sheet.split:
                raise InputError(sheet.doubt)
            splits += [sheet.split] * sheet.length
            places[sheet.split].append(sheet.name)
            continue
        meant = _split_values(column, cells)
        if config.test_split:  # which leaves no doubt about further splits
            meant = [split or cell or None for split, cell in zip(meant, cells, strict=True)]
        if None in meant:
            row = meant.index(None)
            raise InputError(
                f"{sheet.describe(row)}: the split must be train, test or val, and {column!r} holds {cells[row]!r}. "
                f"Change it, {'name the split to score on with test-split, ' if cells[row] else ''}"
                "or set split-column to another column or to none."
            )
        if TRAIN in meant and sheet.split != TRAIN and not sheet.doubt and not config.split_column:
            raise InputError(
                f"{sheet.describe(meant.index(TRAIN))} is a training row by the column {column!r}, and a {sheet.split} "
                f"row by its table's name. Set split-column = {column} to follow the column, or none for the name."
            )
        splits += filter(None, meant)
        for value, split in dict(zip(cells, meant, strict=True)).items():
            places[str(split)].append(f"{sheet.name} where {column} is {value}")
    return splits, places
