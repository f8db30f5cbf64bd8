"""Which of an edge list's further columns is a weight. One counts as such only where that is certain."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fedflower.base.tables import Row

from ..checks import TopologyError
from ..topology import Topology
from ..weights import REPLACED_WEIGHTS, UNUSED_WEIGHTS
from .cells import number
from .request import Request
from .rows import lines_of, shown
from .titles import names_weight, words_in

_LINK_WORDS = {"connected", "linked", "link", "adjacent", "adjacency", "edge"}
_SWITCH_WORDS = {"active", "enabled", "value", "up", "on", "w"}
_NUMBERING_WORDS = {"id", "key", "index"}


class Column(NamedTuple):
    title: str
    description: str
    cells: list[str]
    follows_ends: bool
    """It stands where a weight would, in a file that does not name the ends."""

    def numbers(self) -> np.ndarray | None:
        values = [number(cell or "1") for cell in self.cells]
        return None if None in values else np.array(values)

    def marks_links(self) -> bool:
        """Whether it says, by 1 and 0, which of the rows are links."""
        words = words_in(self.title) - {"is", "has"}
        is_so_named = bool(words) and words <= _LINK_WORDS if self.title else self.follows_ends
        return is_so_named and len(self.cells) > 2 and {number(cell) for cell in self.cells} <= {0, 1}


@dataclass(frozen=True)
class Links:
    """An edge for each row, between positions in `node_names`."""

    request: Request
    rows: Sequence[Row]
    node_names: list[str]
    sources: np.ndarray
    targets: np.ndarray

    def topology(self, columns: list[Column]) -> Topology:
        if self.request.directed:
            self._check_is_not_undirected(columns)
        named = [column for column in columns if names_weight(column.title)]
        if len(named) > 1:
            raise TopologyError(f"The weights are in {' or in '.join(c.description for c in named)}. Rename one.")
        likely = named or [column for column in columns if column.follows_ends or column.marks_links()]
        used = likely[0] if likely else None
        unused = [column for column in columns if column is not used]
        if not used:
            for column in unused:
                self._check_is_no_switch(column)
        topology = self._weighted_by(used) if used else self._from(self._matrix(np.ones(len(self.rows))))
        if not unused:
            return topology
        remedy = "" if used else " A column of weights must be called `weight`."
        return topology.with_notes(f"Not used: {', '.join(column.description for column in unused)}.{remedy}")

    def _check_is_not_undirected(self, columns: list[Column]) -> None:
        """Gephi writes each edge's type into a column."""
        for column in columns:
            for row, cell in zip(self.rows, column.cells, strict=True):
                if cell.lower() in ("undirected", "mutual"):
                    raise TopologyError(
                        f"{shown(row)} is marked as {cell}, but for push-sum a row leads one way. "
                        f"Write a row for each direction, and remove {column.description}."
                    )

    def _weighted_by(self, column: Column) -> Topology:
        if (weights := column.numbers()) is None:
            line, cell = next(
                (r.line, c) for r, c in zip(self.rows, column.cells, strict=True) if number(c or "1") is None
            )
            raise TopologyError(
                f"Line {line} has {cell!r} where a weight belongs. Write a number, remove the column, "
                "or name the columns in a header with `source` and `target`."
            )
        matrix, unlinked = self._matrix(weights), self._rows_at_zero(weights)
        notes = [f"{lines_of(unlinked)} no link, for the 0 in {column.description}."] if unlinked else []
        if (matrix.data != 1).any() and self.request.directed:
            notes.insert(0, UNUSED_WEIGHTS)
        elif (matrix.data != 1).any():
            with suppress(TopologyError):
                return self._from(matrix).with_notes(*notes)
            notes.insert(0, REPLACED_WEIGHTS)
        if unlinked and not (names_weight(column.title) or column.marks_links()):
            raise _doubt(column, unlinked[0])
        return self._from(matrix != 0).with_notes(*notes)

    def _check_is_no_switch(self, column: Column) -> None:
        """A column of another name is passed over, unless its zeros may well mean that there is no link."""
        values, words = column.numbers(), words_in(column.title)
        if values is None or not values.any() or words & _NUMBERING_WORDS or not (zeros := self._rows_at_zero(values)):
            return
        if self._lists_every_pair() or "weight" in words or words - {"is"} <= _SWITCH_WORDS:
            raise _doubt(column, zeros[0])

    def _lists_every_pair(self) -> bool:
        size, (low, high) = len(self.node_names), np.sort([self.sources, self.targets], 0)
        return len(self.rows) > 3 and len(np.unique((low * size + high)[low != high])) == size * (size - 1) // 2

    def _rows_at_zero(self, values: np.ndarray) -> list[Row]:
        return [self.rows[at] for at in np.flatnonzero((values == 0) & (self.sources != self.targets)).tolist()]

    def _matrix(self, weights: np.ndarray) -> csr_array:
        size = len(self.node_names)
        low, high = (self.sources, self.targets) if self.request.directed else np.sort([self.sources, self.targets], 0)
        _, first, same_edge = np.unique(low * size + high, return_index=True, return_inverse=True)
        if len(clashes := np.flatnonzero(weights != weights[first][same_edge])):
            edge = " - ".join(self.node_names[end[clashes[0]]] for end in (self.sources, self.targets))
            raise TopologyError(f"Line {self.rows[clashes[0]].line} gives the edge {edge} a second weight. Keep one.")
        first = first[weights[first] != 0]
        mirrored = first[(low[first] != high[first]) & (not self.request.directed)]
        places = np.concatenate([low[first], high[mirrored]]), np.concatenate([high[first], low[mirrored]])
        return csr_array((weights[np.concatenate([first, mirrored])], places), shape=(size, size))

    def _from(self, matrix: csr_array) -> Topology:
        return self.request.from_matrix(matrix, self.node_names)


def _doubt(column: Column, row: Row) -> TopologyError:
    return TopologyError(
        f"{shown(row)} is no link if {column.description} is a weight, and is one if it is something else. "
        "Write a header with `source` and `target`, and call that column `weight` or remove it."
    )
