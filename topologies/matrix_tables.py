"""Tables with a row and a column per node, with or without labels."""

from collections import Counter

import numpy as np

from .checks import TopologyError
from .edge_lists import node_keys
from .tables import Line, number, whole_number
from .topology import Topology
from .weights import from_matrix


def looks_like_matrix(lines: list[Line]) -> bool:
    """Tell a matrix from an edge list that has no known header."""
    rows = [line.cells for line in lines]
    body = [cells for cells in rows if any(number(cell) is not None for cell in cells[1:])]
    if not body:
        return False
    if 2 * sum(len(cells) > 1 and _is_word(cells[1]) for cells in body) > len(body):
        return False
    if Counter(map(len, body)).most_common(1)[0][0] > 3:
        return True
    return _is_small_matrix(rows, body)


def _is_small_matrix(rows: list[list[str]], body: list[list[str]]) -> bool:
    """With up to three columns, a matrix shows by its labels, its symmetry, or values that all lie within 0..1."""
    top, side = rows[0], [cells[0] for cells in rows[1:]]
    if len(rows) == len(top) and (not top[0] or (len(top) == 3 and top[1:] == side)):
        return True
    if len(body) == 4 and body[0] in (["0", "1", "2"], ["1", "2", "3"]):
        body = body[1:]
    values = [[number(cell) for cell in cells] for cells in body]
    if len(body) > 1 and all(value is not None and value <= 1 for row in values for value in row[:2]):
        return True
    return len(body) == 3 and values == [list(column) for column in zip(*values, strict=False)]


def from_matrix_table(lines: list[Line], name: str) -> Topology:
    """An empty cell is 0. Where rows and columns both have labels, the columns may come in any order."""
    start = next((row for row, line in enumerate(lines) if _is_mostly_numbers(line.cells[1:])), 0)
    above, body = lines[:start], lines[start:]
    width = Counter(len(line.cells) for line in body).most_common(1)[0][0]
    header = above[-1].cells if above and len(above[-1].cells) in (width - 1, width) else None
    if header is None and _is_numbered_header(body, width):
        header, body = body[0].cells, body[1:]
    body = [line for line in body if not (header and line.cells == header and any(map(_is_word, header)))]

    for line in body:
        if len(line.cells) < width or any(line.cells[width:]):
            raise TopologyError(
                f"Line {line.number} has {len(line.cells)} cells, where the other rows have {width}. "
                "Give it a cell per node, or remove it."
            )
    first_column = [line.cells[0] for line in body]
    labelled = all(map(_is_word, first_column)) or (
        width == len(body) + 1 and (any(map(_is_word, first_column)) or _are_numbered(first_column))
    )
    size = width - labelled
    if size != len(body):
        raise TopologyError(
            f"Lines {body[0].number} to {body[-1].number} hold {len(body)} rows of {size} weights. A matrix needs a "
            "row and a column per node; an edge list needs two columns, or a header with `source` and `target`."
        )
    matrix = np.array([[_weight(line, column) for column in range(labelled, width)] for line in body])

    row_names = _names(first_column) if labelled else None
    column_names = _names(header[-size:]) if header and len(header) >= size else None
    if row_names and column_names:
        matrix = matrix[:, _column_order(row_names, column_names)]
    try:
        return from_matrix(matrix, name=name, node_names=row_names or column_names)
    except TopologyError as error:
        if row_names or column_names:
            raise
        raise TopologyError(f"{error} Nodes count from 0, on line {body[0].number}.") from None


def _is_word(cell: str) -> bool:
    return bool(cell) and number(cell) is None


def _is_mostly_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return bool(filled) and 2 * sum(map(_is_word, filled)) <= len(filled)


def _are_numbered(cells: list[str]) -> bool:
    numbers = set(map(whole_number, cells))
    return None not in numbers and len(numbers) == len(cells)


def _is_numbered_header(lines: list[Line], width: int) -> bool:
    cells = lines[0].cells
    if _are_numbered(cells) and len(cells) == len(lines) - 1:
        return True
    has_corner = number(cells[0]) is None and len(lines) == width > 2
    return has_corner and _are_numbered(cells[1:]) and _are_numbered([line.cells[0] for line in lines[1:]])


def _weight(line: Line, column: int) -> float:
    if (value := number(line.cells[column] or "0")) is None:
        raise TopologyError(
            f"Line {line.number}, column {column + 1}, has {line.cells[column]!r}. Write a number, 0 for no link."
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


def _column_order(row_names: list[str], column_names: list[str]) -> list[int]:
    column_of = {name.casefold(): column for column, name in enumerate(column_names)}
    missing = [name for name in row_names if name.casefold() not in column_of]
    if len(missing) == len(row_names):
        return list(range(len(row_names)))  # Stock headings, such as R's V1, V2.
    if missing:
        raise TopologyError(f"Node {missing[0]!r} has a row but no column. Label rows and columns alike.")
    return [column_of[name.casefold()] for name in row_names]
