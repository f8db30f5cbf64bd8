"""Reads a CSV of file, label and optionally client and split, as a person or a spreadsheet saves it."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fedflower.base.errors import InputError
from fedflower.base.text import decode_text
from fedflower.config import Config
from fedflower.data import names
from fedflower.data.files import IMAGE_SUFFIXES
from fedflower.data.source import ImageFile

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_TABLE_BYTES = 2**30
_DELIMITERS = ",;\t| "
_SAMPLE_CHARACTERS = 2**16
_IMAGE_ENDINGS = tuple(IMAGE_SUFFIXES)
# What spreadsheets and pandas write for a missing value. `none` and `NA` can be real classes.
_PLACEHOLDER = re.compile(r"nan|-?inf|#?n/a|<na>|#[a-z/0]+[!?]", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_label_table(table: Path, config: Config) -> list[ImageFile]:
    text = _read_text(table)
    try:
        delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(text[:_SAMPLE_CHARACTERS], delimiter))
        rows = _rows(text, delimiter)
    except csv.Error as error:
        raise InputError(f"{table} is not a CSV file: {error}. Check its quotes.") from None
    header, body = _take_header(table, rows)
    file_at, label_at, client_at, split_at = _find_columns(table, header, body, config)

    files: dict[tuple[Path, str], tuple[int, ImageFile]] = {}
    for row in body:
        if any(row.cells[len(header) :]):
            raise InputError(
                f"{table}, line {row.line} has more cells than the {len(header)} columns. "
                f"Put quotes around text that holds {delimiter!r}."
            )
        split = names.TRAIN if split_at is None else names.split_named(_cell(table, row, split_at, "split"))
        if split is None:
            raise InputError(f"{table}, line {row.line}: the split must be train, test or val.")
        file = ImageFile(
            path=_locate(table.parent, _cell(table, row, file_at, "file")),
            label=_whole_number(_cell(table, row, label_at, "label")),
            split=split,
            client=_whole_number(_cell(table, row, client_at, "client"))
            if client_at is not None and split == names.TRAIN
            else "",
        )
        line, earlier = files.setdefault((file.path, file.client), (row.line, file))
        if (names.fold(earlier.label), earlier.split) != (names.fold(file.label), file.split):
            raise InputError(f"{table}: lines {line} and {row.line} disagree about {file.path.name}. Keep one.")
    # Sorted, so that sorting the sheet changes neither the held-out share nor the clients' split.
    return sorted(file for _, file in files.values())


def _read_text(table: Path) -> str:
    if table.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{table} is larger than {MAX_TABLE_BYTES // 2**30} GiB, which is the limit. Use Parquet.")
    text = decode_text(table.read_bytes())
    if "\0" in text:
        raise InputError(f"{table} is not a text file. Save it as CSV, in UTF-8.")
    return text.rstrip("\x1a")


def _rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells) and not (row.cells[0].startswith(("#", "```")) and _is_comment(row))]


def _is_comment(row: Row) -> bool:
    return not _names_image(row) and not _is_header(row)


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(_IMAGE_ENDINGS)


def _names_image(row: Row) -> bool:
    return any(map(_is_image, row.cells))


def _is_header(row: Row) -> bool:
    cells = [cell.lstrip("# ") for cell in row.cells]
    return all(names.usual_column(cells, usual) for usual in (names.IMAGE_COLUMNS, names.LABEL_COLUMNS))


def _fit(sample: str, delimiter: str) -> tuple[bool, int]:
    """How well a delimiter cuts the sample into a header, and rows of a file and something else."""
    rows = [row for row in _rows(sample, delimiter) if sum(map(bool, row.cells)) > 1]
    # Titles and names have spaces too, so those delimit only where nothing else does.
    is_likely = delimiter != " " and any(_is_header(row) or _names_image(row) for row in rows)
    return is_likely, sum(1 + _is_header(row) + 2 * _names_image(row) for row in rows)


def _take_header(table: Path, rows: list[Row]) -> tuple[list[str], list[Row]]:
    """The header is the last row of several cells above the first file; rows above it are titles."""
    wide = [position for position, row in enumerate(rows) if sum(map(bool, row.cells)) > 1]
    if not wide:
        raise InputError(f"{table} has no rows of a file and a label. Write lines such as photos/1.jpg,cat.")
    first_file = next((position for position, row in enumerate(rows) if _names_image(row)), None)
    above = wide[:1] if first_file is None else [position for position in wide if position < first_file]
    if above:
        start = next((position for position in above if _is_header(rows[position])), above[-1])
        header = [cell.lstrip("# ") for cell in rows[start].cells]
        body = [row for row in rows[start + 1 :] if row.cells != rows[start].cells]  # joined files repeat it
        if not body:
            raise InputError(f"{table} has a header and no rows. Add lines such as photos/1.jpg,cat.")
        return header, body
    body = rows[first_file:]
    header, unnamed = [], ["label", "client"]
    for position in range(len(body[0].cells)):
        cells = _column(body, position)
        is_file = "file" not in header and any(map(_is_image, cells))
        header.append("file" if is_file else unnamed.pop(0) if unnamed and any(cells) else "")
    return header, body


def _find_columns(
    table: Path, header: list[str], body: list[Row], config: Config
) -> tuple[int, int, int | None, int | None]:
    columns = [name for name in header if name]
    with_images = [name for name in columns if any(map(_is_image, _column(body, header.index(name))))]
    file = names.choose_column(
        "image-column", config.image_column, columns, names.IMAGE_COLUMNS, with_images or columns
    )
    split = names.usual_column(columns, names.SPLIT_COLUMNS)
    others = [name for name in columns if name not in (file, split, names.usual_column(columns, names.CLIENT_COLUMNS))]
    label = names.choose_column("label-column", config.label_column, columns, names.LABEL_COLUMNS, others)
    client = names.client_column(columns, table) if config.partition == "natural" else None
    keys = [names.column_key(name) for name in columns]
    if twice := next((name for name in (file, label, client) if name and keys.count(names.column_key(name)) > 1), None):
        raise InputError(f"{table} has two columns named {twice!r}. Rename one.")
    return (
        header.index(file),
        header.index(label),
        header.index(client) if client else None,
        header.index(split) if split else None,
    )


def _column(body: Sequence[Row], position: int) -> list[str]:
    return [row.cells[position] for row in body[:1000] if position < len(row.cells)]


def _cell(table: Path, row: Row, position: int, what: str) -> str:
    cell = row.cells[position] if position < len(row.cells) else ""
    if not cell or _PLACEHOLDER.fullmatch(cell):
        found = f", only {cell!r}" if cell else ""
        raise InputError(f"{table}, line {row.line} has no {what}{found}. Fill it in, or remove the line.")
    if re.search(r"[\x00-\x1f]", cell):
        raise InputError(
            f"{table}, line {row.line}: the {what} {cell[:60]!r} holds a line break or a control character. "
            "Remove it, or close the open quote."
        )
    return cell


def _whole_number(name: str) -> str:
    """Spreadsheets and pandas write the class 3 as 3.0, 3,0 or 3E+00."""
    if re.fullmatch(r"\d([.,]\d+)?E\+0\d", name, re.IGNORECASE):
        number = float(name.replace(",", "."))
        return str(int(number)) if number.is_integer() else name
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", name)


def _locate(folder: Path, written: str) -> Path:
    """The file, even if it was written with Windows' separators or another system's form of accents."""
    forward = os.path.expanduser(written.replace("\\", "/"))
    spellings = (written, forward, unicodedata.normalize("NFC", forward), unicodedata.normalize("NFD", forward))
    candidates = (folder / os.fsdecode(name.encode()) for name in spellings)  # UTF-8, whatever the locale
    return next(filter(os.path.exists, candidates), folder / forward)
