"""Which column of a table says the split, and what its cells mean."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.config.keys.data import NONE
from fedflower.data import names
from fedflower.data.account import Account
from fedflower.data.names import TEST, TRAIN, column_key, listed
from fedflower.data.readers.sheets import Sheet, cells_of, joined, one_of, training_sheet

_FLAG = re.compile(r"(is|in|for)?(train|training|test|testing|val|valid|validation)(set|image|img|data)?")
_TRUTH = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
_MOST_SPLITS = 10


def is_split_flag(column: str) -> bool:
    return bool(_FLAG.fullmatch(column_key(column)))


def split_column(sheets: Sequence[Sheet], free: Sequence[str], account: Account, config: Config) -> str | None:
    if config.split_column:
        is_off = config.split_column.lower() == NONE
        return None if is_off else names.named_column("split-column", config.split_column, free)
    main = training_sheet(sheets)
    named_files = len({sheet.split for sheet in sheets}) > 1 and not any(sheet.doubt for sheet in sheets)
    usual = [name for key in names.SPLIT_COLUMNS for name in free if column_key(name) == key]
    others = [name for name in free if name not in usual and column_key(name) not in names.LABEL_COLUMNS]
    distinct = {name: set(joined(sheets, name)) - {""} for name in usual + ([] if named_files else others)}
    found = [name for name in usual if any(map(names.splits_in, distinct[name]))]
    if named_files:
        others = []
    found += [name for name in others if _holds_splits(name, distinct[name], name in main.unnamed and len(free) > 1)]

    def agree(first: str, second: str) -> bool:
        return _split_values(first, main.values(first)) == _split_values(second, main.values(second))

    if found or named_files:
        return one_of(found, agree, "split", main, account)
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
    if len(values) > _MOST_SPLITS:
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


def splits_of_rows(
    sheets: Sequence[Sheet], column: str | None, config: Config
) -> tuple[list[str], dict[str, list[str]]]:
    splits: list[str] = []
    places: dict[str, list[str]] = defaultdict(list)
    for sheet in sheets:
        cells = cells_of(sheet, column)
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
