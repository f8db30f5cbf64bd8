"""What a cell of a graph's table says: a number, or the name of a node."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ..checks import TopologyError

_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?(%|/ ?[1-9]\d*)?")
_WHOLE_NUMBER = re.compile(r"'?(\d{1,18})(?:[.,]0{1,2}|\.0+)?")


@lru_cache(maxsize=2**15)
def number(cell: str) -> float | None:
    """The value of a cell such as 0.25, 0,25, 1/4, 25% or TRUE, and None for anything else."""
    text = unicodedata.normalize("NFKC", cell).lower().lstrip("'").replace(",", ".").replace("\u2212", "-")
    if text in ("true", "false"):
        return float(text == "true")
    if not (match := _NUMBER.fullmatch(text)):
        return None
    value, unit = match.groups()
    return float(value) / (1 if not unit else 100 if unit == "%" else float(unit[1:]))


@lru_cache(maxsize=2**15)
def whole_number(cell: str) -> int | None:
    """The integer that a node's label spells, which a spreadsheet may have saved as 3.0 or 3,00."""
    if match := _WHOLE_NUMBER.fullmatch(cell):
        return int(match[1])
    value = number(cell) if "e+" in cell.lower() else None  # numpy.savetxt
    return int(value) if value is not None and value.is_integer() else None


def is_word(cell: str) -> bool:
    return bool(cell) and number(cell) is None


def are_numbered(cells: Sequence[str]) -> bool:
    """Whether the cells are whole numbers, each once."""
    numbers = set(map(whole_number, cells))
    return None not in numbers and len(numbers) == len(cells)


def count_up(cells: Sequence[str]) -> bool:
    """Whether the cells are 0, 1, 2... or 1, 2, 3..., in that order."""
    numbers = list(map(whole_number, cells))
    return any(numbers == list(range(first, first + len(cells))) for first in (0, 1))


def node_keys(labels: Iterable[str]) -> dict[str, int | str]:
    """The node that each label means: an integer if all labels are, so that 10 follows 9 and 3.0 is 3."""
    names = {label: " ".join(label.split()) for label in dict.fromkeys(labels)}
    numbers: dict[str, int | str] = {label: n for label in names if (n := whole_number(label)) is not None}
    if len(numbers) == len(names):
        return numbers
    spellings: dict[str, str] = {}
    for name in names.values():
        plain = unicodedata.normalize("NFKC", name).casefold().strip(" .,;:*'")
        if (other := spellings.setdefault(plain, name)) != name:
            raise TopologyError(f"Nodes {other!r} and {name!r} look alike. Use one spelling, or distinct names.")
    return dict(names)
