"""Where a table's header stands. Each reader knows its own columns' names, and the rest is the same for all."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fedflower.base.tables import Row


class HeadedRows(NamedTuple):
    above: Sequence[Row]
    header: Row
    body: list[Row]


def find_header(rows: Sequence[Row], is_header: Callable[[Row], bool], within: int | None = None) -> HeadedRows | None:
    """Split the rows at the first header among the first `within`. The copies in joined files are dropped."""
    for position, header in enumerate(rows[:within]):
        if is_header(header):
            body = [row for row in rows[position + 1 :] if not _repeats(row, header)]
            return HeadedRows(rows[:position], header, body)
    return None


def numbers_columns(row: Row) -> bool:
    """Whether it is the header 0,1,2 that pandas writes for columns without names."""
    cells = row.cells[not row.cells[0] :]
    return len(cells) > 1 and cells == list(map(str, range(len(cells))))


def _repeats(row: Row, header: Row) -> bool:
    return "\t".join(row.cells).lower() == "\t".join(header.cells).lower()
