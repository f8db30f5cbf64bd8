"""Text files as people and spreadsheets save them, reduced to rows of cells."""

import codecs
import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from .checks import TopologyError

# On a tie the first wins: a comma beside a semicolon is a decimal comma.
_SEPARATORS = ("\t", ";", "|", ",", " ")
# "#1" is a node, and "#N/A" or "#REF!" a spreadsheet's error: neither starts a comment.
_COMMENT = re.compile(r"\s*(#(?!\d|N/A|[A-Z/0]+[!?])|%|```|\"?sep=.\"?$)")
_NETWORKX_ATTRIBUTES = re.compile(r"\{(?:.*'weight': ([^,}]+))?.*\}\s*$")
_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?(%|/ ?[1-9]\d*)?")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))


class Line(NamedTuple):
    number: int
    cells: list[str]


def decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if b"\0" in content:
        raise TopologyError("The file is not text. From a spreadsheet, save it as CSV.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def read_table(text: str) -> list[Line]:
    """The rows that hold something, less comments and the empty columns on either side."""
    text = unicodedata.normalize("NFC", text).translate(_INVISIBLE).replace("\xa0", " ")
    raw = [
        "" if _COMMENT.match(line) else _NETWORKX_ATTRIBUTES.sub(r"\1", line) if "{" in line else line
        for line in re.split(r"\r*\n|\r", text)
    ]
    sample = [line for line in raw if line.strip()][:50]
    try:
        separator = max(_SEPARATORS, key=lambda separator: _evenness(sample, separator))
        lines = [line for line in _split(raw, separator) if any(line.cells)]
    except csv.Error as error:
        raise TopologyError(f"The file is not a table ({error}). Check its quotes.") from None
    if not lines:
        raise TopologyError("The file is empty. Write an edge per line, such as `0,1`.")
    filled = {column for line in lines for column, cell in enumerate(line.cells) if cell}
    span = slice(min(filled), max(filled) + 1)
    return [Line(line.number, line.cells[span]) for line in lines]


@lru_cache(maxsize=4096)
def number(cell: str) -> float | None:
    """Reads 0.25, 0,25, 1/4, 25%, TRUE and FALSE; None for anything else."""
    text = unicodedata.normalize("NFKC", cell).lower().lstrip("'").replace(",", ".").replace("\u2212", "-")
    if text in ("true", "false"):
        return float(text == "true")
    if not (match := _NUMBER.fullmatch(text)):
        return None
    value, unit = match.groups()
    return float(value) / (1 if not unit else 100 if unit == "%" else float(unit[1:]))


def whole_number(cell: str) -> int | None:
    """The integer that a node's label spells, which a spreadsheet may have saved as 3.0 or 3,00."""
    match = re.fullmatch(r"'?(\d{1,18})(?:[.,]0{1,2}|\.0+)?", cell)
    if match:
        return int(match[1])
    value = number(cell) if "e+" in cell.lower() else None  # numpy.savetxt
    return int(value) if value is not None and value.is_integer() else None


def _split(raw: list[str], separator: str) -> Iterator[Line]:
    if separator == " ":
        raw = [line.replace("\t", " ").strip() for line in raw]
    reader = csv.reader((line + "\n" for line in raw), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield Line(reader.line_num, [" ".join(cell.split()) for cell in cells])


def _evenness(sample: list[str], separator: str) -> tuple[bool, int]:
    """Whether the separator splits most rows, and else how many rows it gives the same width."""
    rows = [line.cells for line in _split(sample, separator) if len(line.cells) > 1]
    if separator == "," and any(re.fullmatch(r"\d+ \d+", cell) for cells in rows for cell in cells):
        return False, 0  # Decimal commas between spaces.
    if 2 * len(rows) > len(sample):
        return True, 0
    return False, max(Counter(map(len, rows)).values(), default=0)
