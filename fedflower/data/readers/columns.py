"""Which column of a table holds the label, the client and the group, in tables of every format."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.config.keys.data import NONE
from fedflower.data import names
from fedflower.data.account import Account
from fedflower.data.names import column_key, listed
from fedflower.data.readers.class_columns import is_binary, marked_columns, with_label_column
from fedflower.data.readers.groups import group_columns, group_name, says_id
from fedflower.data.readers.sheets import Sheet, joined, one_of, training_sheet
from fedflower.data.readers.split_columns import is_split_flag, split_column, splits_of_rows

_ROW_NUMBER = re.compile(r"|index|idx|id|no\.?|nr\.?|row|rowid|level0|unnamed:\d+(\.\d+)?|indexlevel\d|imageid")
_FEWEST_GROUPS = 5
_CLASS_COLUMNS = "a column per class"
_MANY_ROWS = 10


class NoOwnersError(InputError):
    """No column names the rows' clients."""


class Cells(NamedTuple):
    """Each row's values, over all sheets."""

    labels: list[str]
    splits: list[str]
    clients: list[str] | None
    places: dict[str, list[str]]
    label_column: str
    split_column: str | None
    groups: list[str] | None


def read_columns(sheets: Sequence[Sheet], image_column: str, account: Account, config: Config) -> Cells:
    if classes := _class_columns(training_sheet(sheets), image_column, config):
        sheets = [with_label_column(sheet, classes, _CLASS_COLUMNS) for sheet in sheets]
    main = training_sheet(sheets)
    columns = [name for name in main.columns if name != image_column]
    keys = {
        "label-column": _CLASS_COLUMNS if classes else config.label_column,
        "client-column": _client_key(columns, config),
        "group-column": "" if config.group_column.lower() == NONE else config.group_column,
    }
    label, client, group = (names.named_column(key, name, columns) if name else None for key, name in keys.items())
    split = split_column(sheets, [name for name in columns if name not in (label, client, group)], account, config)
    free = [name for name in columns if name not in (label, client, split, group)]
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

    grouping = (
        [group] if group else _group_columns(sheets, [c for c in columns if c not in (label, client, split)], config)
    )
    roles = [("images", image_column), ("labels", label), ("clients", client), ("splits", split)]
    roles += [("groups", name) for name in grouping]
    for role, name in roles:
        if name == _CLASS_COLUMNS:
            account.take(role, f"{name}: {listed(classes)}")
        elif name:
            account.take(role, name if name in main.unnamed else f"column {name!r}")
    if unused := [name for name in columns if name not in {taken for _, taken in roles}]:
        account.take("unused columns", listed(unused, limit=50))
    splits, places = splits_of_rows(sheets, split, config)
    clients = joined(sheets, client) if client else None
    return Cells(joined(sheets, label), splits, clients, places, label, split, _groups(sheets, grouping))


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


def _all_differ(values: Sequence[str]) -> bool:
    return len(set(values)) == len(values)


def _usual(sheet: Sheet, columns: Sequence[str], role: str, account: Account) -> str | None:
    usual = names.LABEL_COLUMNS if role == "label" else names.CLIENT_COLUMNS
    found = [name for key in usual for name in columns if column_key(name) == key]

    def agree(first: str, second: str) -> bool:
        left, right = sheet.values(first), sheet.values(second)
        return len(set(zip(left, right, strict=True))) == len(set(left)) == len(set(right))

    return one_of(found, agree, role, sheet, account)


def _label_column(sheet: Sheet, free: Sequence[str], account: Account) -> str:
    if found := _usual(sheet, free, "label", account):
        return found
    if groups := group_columns(free):  # alone, `subject` is the label
        free = [name for name in free if name not in groups or not says_id(name)] or free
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


def _class_columns(sheet: Sheet, image_column: str, config: Config) -> list[str]:
    """The columns that each stand for a class. There are none where one column holds the labels."""
    taken = {
        column_key(name) for name in (image_column, config.client_column, config.split_column, config.group_column)
    }
    free = [name for name in sheet.columns if column_key(name) not in taken and name not in sheet.unnamed]
    if config.label_column:
        is_one = "," not in config.label_column or names.usual_column(free, [column_key(config.label_column)])
        return (
            []
            if is_one
            else [names.named_column("label-column", name.strip(), free) for name in config.label_column.split(",")]
        )
    if config.keeps_first_rules or len(free) < 2:
        return []
    binary = [name for name in free if name not in sheet.declared and is_binary(sheet, name)]
    plain = [name for name in binary if not is_split_flag(name)]
    others = [name for name in free if name not in binary]
    if len(plain) < 2 or names.usual_column([*others, *(binary if len(binary) < 3 else ())], names.LABEL_COLUMNS):
        return []
    roles = (*names.CLIENT_COLUMNS, *names.SPLIT_COLUMNS, *map(column_key, filter(says_id, others)))
    rivals = [
        c for c in others if column_key(c) not in roles and not is_row_number(sheet, c) and _can_be_label(sheet, c)
    ]
    for classes in (binary, plain):
        if all(len(marked) == 1 for marked in marked_columns(sheet, classes)):
            if rivals:
                raise InputError(
                    f"Cannot tell which column of {sheet.name} holds the label. For a column per class, set "
                    f'label-column = "{",".join(classes)}", or else set it to one of {listed(rivals)}.'
                )
            return classes
    return [] if rivals or set(plain) & set(sheet.declared) or names.usual_column(plain, names.LABEL_COLUMNS) else plain


def _group_columns(sheets: Sequence[Sheet], free: Sequence[str], config: Config) -> list[str]:
    if config.keeps_first_rules or config.group_column:
        return []
    found: list[str] = []
    for name in group_columns(free):
        cells = joined(sheets, name)
        groups = set(map(group_name, set(cells)))
        if not says_id(name) and 0 < len(groups - {""}) < min(_FEWEST_GROUPS, len(cells)):
            if found:
                continue
            raise InputError(
                f"In {training_sheet(sheets).name}, the column {name!r} holds only {listed(sorted(set(cells)))}, "
                f"which may be groups of similar images or something else. Set group-column = {name} to keep each on "
                "one side of the test split, or name another column, or none."
            )
        found.append(name)
        if "" not in groups:
            break
    return found


def _groups(sheets: Sequence[Sheet], columns: Sequence[str]) -> list[str] | None:
    """Each row's group is in the first of the columns that names one."""
    named = []
    for cells in (joined(sheets, column) for column in columns):
        meaning = {cell: group_name(cell) for cell in set(cells)}
        named.append([meaning[cell] for cell in cells])
    return [next(filter(None, each), "") for each in zip(*named, strict=True)] if named else None
