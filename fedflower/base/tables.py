"""Text tables as people, spreadsheets and programs save them, reduced to rows of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from fedflower.base.errors import InputError
from fedflower.base.text import DecodedText, decode

# On a tie the first wins: a comma beside a semicolon is a decimal comma, and names have spaces.
_DELIMITERS = "\t;|, "
_SAMPLE_CHARACTERS = 2**16  # below the csv module's limit for a cell, so that an open quote fails only later
_SAMPLE_ROWS = 200
_COMMENT_MARKS = ("#", "%", "```")
_EXCEL_DELIMITER_LINE = re.compile(r'\A"?sep=(.)"?[,;]*$', re.MULTILINE)


class TableError(InputError):
    """The file is not a text table. The message does not name the file."""


class Row(NamedTuple):
    line: int
    """The line on which the row starts, counted from 1."""
    cells: list[str]
    has_comment_mark: bool = False
    """Whether it starts with an unquoted `#`, `%` or code fence. Only the caller can tell a comment from data."""


class Table(NamedTuple):
    rows: list[Row]
    delimiter: str
    encoding: str
    is_unicode: bool
    confidence: float


def read_table(file: Path, recognises: Callable[[Row], bool] | None = None, code_page: str = "") -> Table:
    """Every row that holds something, with its cells stripped. Messages start with the path."""
    try:
        decoded = table_text(file.read_bytes(), code_page)
        delimiter = choose_delimiter(decoded.text, recognises)
        rows = list(split_rows(decoded.text, delimiter))
        return Table(rows, delimiter, decoded.encoding, decoded.is_unicode, decoded.confidence)
    except TableError as error:
        raise InputError(f"{file}: {error}") from None


def table_text(content: bytes, code_page: str = "") -> DecodedText:
    """The text with plain line ends, less the marks that editors and joined files leave in it."""
    text, encoding, confidence = decode(content, code_page)
    if "\0" in text:
        raise TableError("The file is not a text file. From a spreadsheet, save it as CSV, in UTF-8.")
    # The csv module ends lines with \r\r\n on Windows, unless the file was opened with newline="".
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return DecodedText(text.replace("\ufeff", "").replace("\x1a", ""), encoding, confidence)


def choose_delimiter(text: str, recognises: Callable[[Row], bool] | None = None) -> str:
    """The first of tab, semicolon, bar, comma and space that splits most rows.

    A caller that knows its rows by sight passes `recognises`, and the delimiter that yields most such rows wins.
    """
    if declared := _EXCEL_DELIMITER_LINE.match(text):
        return declared[1]

    def fit(delimiter: str) -> tuple[bool, int, bool, int]:
        sample = list(islice(split_rows(text[:_SAMPLE_CHARACTERS], delimiter), _SAMPLE_ROWS))
        known = sum(recognises(row) for row in sample if sum(map(bool, row.cells)) > 1) if recognises else 0
        rows = [row for row in sample if not row.has_comment_mark] or sample
        split = [row.cells for row in rows if len(row.cells) > 1]
        if delimiter == "," and any(re.fullmatch(r"\d+ \d+", cell) for cells in split for cell in cells):
            split = []  # decimal commas between spaces
        splits_most = 2 * len(split) > len(rows)
        alike = 0 if splits_most else max(Counter(map(len, split)).values(), default=0)
        return known > 0 and delimiter != " ", known, splits_most, alike

    return max(_DELIMITERS, key=fit)


def split_rows(text: str, delimiter: str) -> Iterator[Row]:
    """The rows of `table_text`'s text that hold something."""
    lines = enumerate(io.StringIO(_EXCEL_DELIMITER_LINE.sub("", text, count=1)), start=1)
    for number, line in lines:
        if delimiter == " ":
            line = line.replace("\t", " ").strip() + "\n"
        marked = line.lstrip().startswith(_COMMENT_MARKS)
        if '"' in line:
            # A quoted cell may go on in the next lines, but a stray quote in a comment must not swallow them.
            cells = _quoted_cells(number, line, iter(()) if marked else (more for _, more in lines), delimiter)
        else:
            cells = line.split(delimiter) if delimiter != " " else list(filter(None, line.split(" ")))
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield Row(number, cells, marked)


def column(rows: Sequence[Row], position: int) -> list[str]:
    """The cells at one position, which are empty where a row is too short."""
    return [row.cells[position] if position < len(row.cells) else "" for row in rows]


def _quoted_cells(number: int, line: str, following: Iterator[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(chain([line], following), delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise TableError(f"The file is not a CSV file from line {number} on ({error}). Check its quotes.") from None
