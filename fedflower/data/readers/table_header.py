"""The header and the rows of a label table, told from its titles and comments."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fedflower.base.errors import InputError
from fedflower.base.headers import find_header, numbers_columns
from fedflower.base.tables import Row, column, read_table
from fedflower.base.text import decode_text
from fedflower.config import Config
from fedflower.data import names
from fedflower.data.account import Account
from fedflower.data.readers.image_finder import ImageFinder, has_image_suffix
from fedflower.data.readers.sheets import Sheet, as_text
from fedflower.data.readers.spaced_labels import with_whole_labels

MAX_TABLE_BYTES = 2**30
SPACED_LABELS = "words of a label"
_SEARCHED_ROWS = 50


class TextSheet(NamedTuple):
    sheet: Sheet
    encoding: str = ""
    """It is empty for Unicode."""
    confidence: float = 1.0


def read_sheet(file: Path, name: str, split: str, finder: ImageFinder, account: Account, config: Config) -> TextSheet:
    if file.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{file} is larger than {MAX_TABLE_BYTES // 2**30} GiB, which is the limit. Use Parquet.")
    if file.suffix.lower() == ".jsonl":
        return TextSheet(_json_sheet(file, name, split, account))
    table = read_table(file, lambda row: _is_header(row) or _names_image(row), config.table_encoding)
    has_suffixes = any(_names_image(row) for row in table.rows if _is_wide(row))
    rows = [row for row in table.rows if not _is_comment(row, has_suffixes, finder)]
    header, body = _take_header(file, rows, has_suffixes, finder)
    titles = [cell.lstrip("# ") for cell in header.cells] if header and not numbers_columns(header) else []
    has_more_columns = len(titles) > 2 or (not titles and (config.partition == "natural" or config.label_column))
    if table.delimiter == " " and not has_more_columns and not config.keeps_first_rules:
        whole = with_whole_labels(file, body, finder, config)
        if any(len(new.cells) < len(old.cells) for new, old in zip(whole, body, strict=True)):
            account.take(SPACED_LABELS, "all the words beside the file")
            body = whole
    width = len((header or body[0]).cells)
    if titles and _has_row_names(body, width):
        titles, width = ["", *titles], width + 1
    if long := next((row for row in body if any(row.cells[width:])), None):
        raise InputError(
            f"{file}, line {long.line} has more cells than the {width} columns. "
            f"Put quotes around text that holds {table.delimiter!r}, or name the column."
        )

    positions: dict[str, int] = {}
    unnamed = []
    for position in range(width):
        title = titles[position] if titles else ""
        if title in positions:
            if _is_usual(title):
                raise InputError(f"{file} has two columns named {title!r}. Rename one.")
            title = f"{title} (column {position + 1})"
        if not title and any(column(body, position)):
            unnamed.append(title := f"column {position + 1}")
        if title:
            positions[title] = position

    values = cache(lambda title: column(body, positions[title]))
    account.rows += len(body)
    account.take("table", f"{name} ({table.encoding}, {f'header on line {header.line}' if header else 'no header'})")
    used = {row.line for row in body} | {header and header.line}
    if other_lines := [row.line for row in table.rows if row.line not in used]:
        account.take("titles and comments", f"{name}, lines {names.listed(other_lines)}")
    sheet = Sheet(
        name, len(body), list(positions), values, lambda row: f"{file}, line {body[row].line}", split, "", unnamed
    )
    return TextSheet(sheet, "" if table.is_unicode else table.encoding, table.confidence)


def _json_sheet(file: Path, name: str, split: str, account: Account) -> Sheet:
    """An object on each line, as in the Hub's metadata.jsonl."""
    records: dict[int, dict[str, Any]] = {}
    for number, line in enumerate(decode_text(file.read_bytes()).lstrip("\ufeff").split("\n"), start=1):
        try:
            records |= {number: {**json.loads(line)}} if line.strip() else {}
        except (ValueError, TypeError):
            raise InputError(
                f'{file}, line {number} is no JSON object such as {{"file_name": "1.jpg", "label": "cat"}}.'
            ) from None
    if not records:
        raise InputError(f"{file} has no rows of a file and a label.")
    lines, columns = list(records), list(dict.fromkeys(key for record in records.values() for key in record))

    @cache
    def values(key: str) -> list[str]:
        cells = (record.get(key) for record in records.values())
        return [";".join(map(as_text, cell)) if isinstance(cell, list) else as_text(cell) for cell in cells]

    account.rows += len(lines)
    account.take("table", name)
    return Sheet(name, len(lines), columns, values, lambda row: f"{file}, line {lines[row]}", split)


def _is_wide(row: Row) -> bool:
    return sum(map(bool, row.cells)) > 1


def _names_image(row: Row) -> bool:
    return any(map(has_image_suffix, row.cells))


def _is_usual(title: str) -> bool:
    usual = names.IMAGE_COLUMNS + names.LABEL_COLUMNS + names.CLIENT_COLUMNS + names.SPLIT_COLUMNS
    return names.column_key(title) in usual


def _is_header(row: Row) -> bool:
    cells = [cell.lstrip("# ") for cell in row.cells]
    kinds = names.IMAGE_COLUMNS + names.ID_COLUMNS, names.LABEL_COLUMNS
    return all(names.usual_column(cells, usual) for usual in kinds) and not _names_image(row)


def _is_comment(row: Row, has_suffixes: bool, finder: ImageFinder) -> bool:
    if not row.has_comment_mark or _is_header(row):
        return False
    return not (
        _is_wide(row) and (_names_image(row) or any(finder.knows(cell, not has_suffixes) for cell in row.cells))
    )


def _has_row_names(body: Sequence[Row], width: int) -> bool:
    """Whether the rows start with numbers that have no title, as R and pandas with index_label=False write them."""
    return all(len(row.cells) == width + 1 and row.cells[0].isdecimal() and row.cells[-1] for row in body) and (
        len({row.cells[0] for row in body}) == len(body) and all(map(_names_image, body))
    )


def _take_header(file: Path, rows: list[Row], has_suffixes: bool, finder: ImageFinder) -> tuple[Row | None, list[Row]]:
    """The header and the rows below it. Without known titles, it is the last wide row above the first image."""
    if not rows or (len(rows) == 1 and not _is_wide(rows[0])):
        raise InputError(f"{file} has no rows of a file and a label. Write lines such as photos/1.jpg,cat.")
    start = _first_image(rows, has_suffixes, finder)
    found = find_header(rows, _is_header, within=start)
    if not found:
        above = [at for at in range(start) if _is_wide(rows[at]) or _is_title_of_column(rows[at])]
        # A row whose image is missing still shows by its label, and must not pass for the header.
        while above and _continues_column(rows[above[-1]], rows[start:]):
            start = above.pop()
        found = find_header(rows, lambda row: row is rows[above[-1]]) if above else None
    if not found:
        return None, rows[start:]
    if not found.body:
        raise InputError(f"{file} has a header and no rows. Add lines such as photos/1.jpg,cat.")
    return found.header, found.body


def _first_image(rows: Sequence[Row], has_suffixes: bool, finder: ImageFinder) -> int:
    for at, row in enumerate(rows if has_suffixes else rows[:_SEARCHED_ROWS]):
        if _is_header(row):
            continue
        is_known = _names_image(row) or any(finder.knows(cell, not has_suffixes) for cell in row.cells)
        is_numbering = at == 0 and numbers_columns(row) and (has_suffixes or _first_cell_recurs(rows))
        if is_known and not is_numbering and (_is_wide(row) or not _is_wide(rows[-1])):
            return at
    # No image is found, which the rows will show one by one.
    return 1 + next((at for fits in (_is_header, _is_wide) for at, row in enumerate(rows) if fits(row)), 0)


def _first_cell_recurs(rows: Sequence[Row]) -> bool:
    return not rows[0].cells[0] or any(row.cells[0] == rows[0].cells[0] for row in rows[1:])


def _is_title_of_column(row: Row) -> bool:
    return any(_is_usual(cell) or names.column_key(cell) in names.ID_COLUMNS for cell in row.cells)


def _continues_column(row: Row, body: Sequence[Row]) -> bool:
    if numbers_columns(row) or _is_title_of_column(row):
        return False
    others = (other.cells for other in body if other.cells != row.cells and len(other.cells) == len(row.cells))
    return any(cell and cell == below for cells in others for cell, below in zip(row.cells, cells, strict=True))
