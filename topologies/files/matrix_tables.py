"""Tables with a row and a column per node, with or without labels."""

import re
from collections import Counter
from contextlib import suppress

import numpy as np

from fedflower.base.tables import Row

from ..checks import TopologyError, check_size
from ..topology import Topology
from .cells import are_numbered, count_up, is_word, node_keys, number
from .request import Request
from .rows import shown, usual_width


def looks_like_matrix(rows: list[Row]) -> bool:
    """Tell a matrix from an edge list that has no known header."""
    table = [row.cells for row in rows]
    body = [cells for cells in table if any(number(cell) is not None for cell in cells[1:])]
    if not body:
        return False
    if 2 * sum(len(cells) > 1 and is_word(cells[1]) for cells in body) > len(body):
        return False
    if Counter(map(len, body)).most_common(1)[0][0] > 3:
        return True
    return _is_small_matrix(table, body)


def _is_small_matrix(rows: list[list[str]], body: list[list[str]]) -> bool:
    """Whether up to three columns are a matrix, as labels, symmetry, or values that all lie within 0..1 show."""
    top, side = rows[0], [cells[0] for cells in rows[1:]]
    if len(rows) == len(top) and (not top[0] or (len(top) == 3 and top[1:] == side)):
        return True
    if len(body) == 4 and body[0] in (["0", "1", "2"], ["1", "2", "3"]):
        body = body[1:]
    values = [[number(cell) for cell in cells] for cells in body]
    if len(body) == 2 and all(len(row) == 3 and row[1] is not None and 0 < row[1] < 1 for row in values):
        return True  # two labelled rows
    if len(body) > 1 and all(value is not None and value <= 1 for row in values for value in row[:2]):
        return True
    return len(body) == 3 and values == [list(column) for column in zip(*values, strict=False)]


def from_matrix_table(rows: list[Row], request: Request) -> Topology:
    """Read a matrix whose empty cells are 0. Where both sides have labels, the columns may come in any order."""
    start = next((at for at, row in enumerate(rows) if _is_mostly_numbers(row.cells[1:])), 0)
    above, body = rows[:start], rows[start:]
    width = usual_width(body)
    header = above[-1].cells if above and len(above[-1].cells) in (width - 1, width) else None
    if header is None and _is_numbered_header(body, width):
        header, body = body[0].cells, body[1:]
    body = [row for row in body if not (header and row.cells == header and any(map(is_word, header)))]

    for row in body:
        if len(row.cells) < width or any(row.cells[width:]):
            raise TopologyError(
                f"Line {row.line} has {len(row.cells)} cells, where the other rows have {width}. "
                "Give it a cell per node, or remove it."
            )
    first_column = [row.cells[0] for row in body]
    labelled = all(map(is_word, first_column)) or (
        width == len(body) + 1 and (any(map(is_word, first_column)) or are_numbered(first_column))
    )
    size = width - labelled
    if size != len(body):
        raise TopologyError(
            f"Lines {body[0].line} to {body[-1].line} hold {len(body)} rows of {size} weights. A matrix needs a "
            "row and a column per node; an edge list needs two columns, or a header with `source` and `target`."
        )
    check_size(size)
    matrix = np.array([_weights(row, labelled, width) for row in body])

    row_names = _names(first_column) if labelled else None
    column_names = _names(header[-size:]) if header and len(header) >= size else None
    notes = [f"{shown(row)} is read as a title." for row in above if not (column_names and row.cells == header)]
    names = row_names or column_names
    if row_names and column_names:
        if order := _column_order(row_names, column_names):
            matrix = matrix[:, order]
        elif count_up(row_names) and not _are_stock_headings(column_names):
            names = column_names  # the rows have pandas's own numbers
        elif not _are_stock_headings(column_names):
            _check_order_shows(matrix, row_names, column_names)
            notes.append("The columns have other labels than the rows, and are taken to be in the rows' order.")
    if names and are_numbered(names):  # as in every other form, numbered nodes go in rising order
        order = sorted(range(size), key=list(map(int, names)).__getitem__)
        matrix, names = matrix[np.ix_(order, order)], [names[at] for at in order]
    try:
        return request.from_matrix(matrix, names).with_notes(*notes)
    except TopologyError as error:
        if names:
            raise
        hint = " If the rows are edges, put the header `source,target` above them." if width <= 4 else ""
        raise TopologyError(f"{error} Nodes count from 0, on line {body[0].line}.{hint}") from None


def _is_mostly_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return bool(filled) and 2 * sum(map(is_word, filled)) <= len(filled)


def _is_numbered_header(rows: list[Row], width: int) -> bool:
    cells = rows[0].cells
    if are_numbered(cells) and len(cells) == len(rows) - 1:
        return True
    has_corner = number(cells[0]) is None and len(rows) == width > 2
    return has_corner and are_numbered(cells[1:]) and are_numbered([row.cells[0] for row in rows[1:]])


def _weights(row: Row, start: int, end: int) -> np.ndarray:
    with suppress(ValueError):  # the usual case, and many times quicker
        if np.isfinite(
            weights := np.array([cell.replace(",", ".") or "0" for cell in row.cells[start:end]], float)
        ).all():
            return weights
    return np.array([_weight(row, column) for column in range(start, end)])


def _weight(row: Row, column: int) -> float:
    if (value := number(row.cells[column] or "0")) is None:
        raise TopologyError(
            f"Line {row.line}, column {column + 1}, has {row.cells[column]!r}. Write a number, 0 for no link."
        )
    return value


def _names(labels: list[str]) -> list[str]:
    if not all(labels):
        raise TopologyError(f"Label {labels.index('') + 1} of {len(labels)} is empty. Name every node, or none.")
    node_of = node_keys(labels)
    names = [str(node_of[label]) for label in labels]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise TopologyError(f"Node {name!r} is listed {count} times. Give each node a name of its own.")
    return names


def _are_stock_headings(labels: list[str]) -> bool:
    """Whether the labels only count, as R's V1, V2 and a spreadsheet's Column1, Column2 do."""
    return count_up([re.sub(r"(?i)^(v|x|var|col|column|unnamed:)[ _.]?", "", label) for label in labels])


def _check_order_shows(matrix: np.ndarray, row_names: list[str], column_names: list[str]) -> None:
    """Refuse columns whose order neither symmetry nor labels such as `to Oslo` confirm."""
    are_alike = all(row.casefold() in column.casefold() for row, column in zip(row_names, column_names, strict=True))
    if not (are_alike or np.allclose(matrix, matrix.T)):
        raise TopologyError(
            f"The matrix is not symmetric, and its columns have other labels than its rows, so {column_names[0]!r} "
            f"may or may not be node {row_names[0]!r}. Label rows and columns alike."
        )


def _column_order(row_names: list[str], column_names: list[str]) -> list[int]:
    """The column of each row's node, or nothing where no label is on both sides."""
    column_of = {name.casefold(): column for column, name in enumerate(column_names)}
    missing = [name for name in row_names if name.casefold() not in column_of]
    if len(missing) == len(row_names):
        return []
    if missing:
        raise TopologyError(f"Node {missing[0]!r} has a row but no column. Label rows and columns alike.")
    return [column_of[name.casefold()] for name in row_names]
