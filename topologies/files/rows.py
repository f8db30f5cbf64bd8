"""The rows of a graph's table, and what in it is a comment, a title or a count."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fedflower.base.tables import Row
from fedflower.base.text import first_few

from ..checks import MAX_EDGES, TopologyError
from .cells import is_word, number, whole_number
from .titles import edge_columns

MAX_ROWS = 2 * MAX_EDGES + 100_000  # each edge in both directions, and room for loops and titles
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_MARKED_NAME = re.compile(r"[#%]\w")


def check_length(rows: int) -> None:
    """Refuse a long list before it is read, since reading takes some seconds for each million rows."""
    if rows > MAX_ROWS:
        raise TopologyError(
            f"The list has {rows:,} rows, and the limit is {MAX_ROWS:,}. Use at most {MAX_EDGES:,} edges, "
            "or the kind `full`."
        )


def usual_width(rows: Sequence[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def shown(row: Row) -> str:
    return f"Line {row.line} ({' | '.join(row.cells)[:80]})"


def lines_of(rows: Sequence[Row]) -> str:
    """The start of a note, such as `Lines 3, 4 are`."""
    numbers = first_few((row.line for row in rows), 5)
    return f"Line {numbers} is" if len(rows) == 1 else f"Lines {numbers} are"


def without_comments(rows: Sequence[Row]) -> tuple[list[Row], list[str]]:
    """The rows that hold data, and a note on such comments as have the shape of data."""
    if not any(row.has_comment_mark for row in rows):
        return list(rows), []
    nodes = _Nodes.of(rows)
    plain = [row for row in rows if not row.has_comment_mark or row.cells[0] in nodes.named] or rows
    width = usual_width(plain)
    kept, struck_out = [], []
    for row in rows:
        if not row.has_comment_mark or nodes.start(row, width):
            kept.append(row)
        elif len(cells := _unmarked(row, width)) == width > 1:
            if row.line < plain[0].line and edge_columns(cells):
                kept.append(Row(row.line, cells))
            elif row.line == plain[0].line - 1 and _may_label_matrix(cells, plain):  # as numpy.savetxt writes them
                kept.append(Row(row.line, row.cells if _MARKED_NAME.match(row.cells[0]) else cells))
            else:
                struck_out.append(row)
    return kept, [f"{lines_of(struck_out)} read as a comment."] if struck_out else []


class _Nodes(NamedTuple):
    """What the whole file shows of its nodes, by which `#D,A` is told from a comment."""

    named: set[str]
    marked_starts: Counter[str]
    are_numbered: bool

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "_Nodes":
        plain = [row for row in rows if not row.has_comment_mark]
        marked = [row for row in rows if row.has_comment_mark and _MARKED_NAME.match(row.cells[0])]
        named = {cell for row in plain for cell in row.cells if cell}
        named |= {cell for row in marked for cell in row.cells[1:] if _MARKED_NAME.match(cell)}
        named |= {cell for row in marked if row.cells[0] in named for cell in row.cells if cell}
        numbered = len(plain) > 1 and all(number(cell) is not None for row in plain[1:] for cell in row.cells[:2])
        return cls(named, Counter(row.cells[0] for row in marked if len(row.cells) > 1), numbered)

    def start(self, row: Row, width: int) -> bool:
        """Whether the marked row starts with a node."""
        first, second = [*row.cells, ""][:2]
        if first in self.named or _SPREADSHEET_ERROR.match(first):
            return True
        if not _MARKED_NAME.match(first) or first[1:] in self.named:
            return False  # prose, or a row that someone struck out
        if _MARKED_NAME.match(second) or (re.match(r"#\d", first) and not self.are_numbered):
            return True
        has_data_shape = len(row.cells) <= max(width, 3) or (second and self.named >= set(row.cells[1:]))
        if has_data_shape and (second in self.named or self.marked_starts[first] > 1):
            raise TopologyError(
                f"{shown(row)} is either a comment or a row of the node {first!r}. For a node, put quotes around its "
                f"name; for a comment, put a space after the {first[0]}."
            )
        return False


def _may_label_matrix(labels: list[str], rows: Sequence[Row]) -> bool:
    is_square = len(labels) == len(rows) > 2 and not any(map(is_word, rows[0].cells))
    distinct = {label.casefold().strip(" .,;:*'") for label in labels}
    return is_square and all(map(is_word, labels)) and len(distinct) == len(labels)


def _unmarked(row: Row, width: int) -> list[str]:
    cells = [row.cells[0].lstrip("#% "), *row.cells[1:]]
    return cells[1:] if not cells[0] and len(cells) > width else cells


def without_margins(rows: list[Row]) -> list[Row]:
    """Drop the empty columns on either side."""
    if not rows:
        raise TopologyError("The file is empty. Write an edge per line, such as `0,1`.")
    widest = max(len(row.cells) for row in rows)

    def first_filled(positions: Iterable[int]) -> int:
        return next(at for at in positions if any(at < len(row.cells) and row.cells[at] for row in rows))

    start, end = first_filled(range(widest)), first_filled(reversed(range(widest))) + 1
    return rows if (start, end) == (0, widest) else [row._replace(cells=row.cells[start:end]) for row in rows]


def is_title(row: Row) -> bool:
    filled = [cell for cell in row.cells if cell]
    return len(filled) == 1 and number(filled[0]) is None and any(map(str.isalpha, filled[0]))


def stated_count(row: Row) -> int | None:
    """The number that stands alone on the row. A 0 or a 1 may be a matrix's only entry there."""
    count = None if any(row.cells[1:]) else whole_number(row.cells[0])
    return count if count and count > 1 else None
