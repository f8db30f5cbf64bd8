"""Which of an edge list's further columns is a weight. One counts as such only where that is certain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fedflower.base.tables import Row

from ..checks import TOLERANCE, TopologyError, UnclearWeightsError
from ..topology import Topology
from ..weights import REPLACED_WEIGHTS, UNUSED_WEIGHTS, from_edge_weights
from .cells import number
from .request import Request
from .rows import lines_of, shown
from .titles import names_weight, words_in

_LINK_WORDS = {"connected", "linked", "link", "adjacent", "adjacency", "edge"}
_STATE_WORDS = {"connected", "linked", "adjacent", "active", "enabled"}
_SWITCH_WORDS = {"active", "enabled", "value", "up", "on", "w"}
_NUMBERING_WORDS = {"id", "key", "index"}
_ANSWERS = {"yes": "1", "y": "1", "no": "0", "n": "0"}


class Column(NamedTuple):
    title: str
    description: str
    cells: list[str]
    follows_ends: bool
    """Whether it stands where a weight would, in a file that does not name the ends."""

    def values(self) -> list[float | None]:
        """Each cell's number. An empty cell is 1, and under a title so is `yes`."""
        answers = _ANSWERS if self.title else {}
        return [number(answers.get(cell.lower(), cell) or "1") for cell in self.cells]

    def is_named_by(self, words: set[str]) -> bool:
        return bool(own := words_in(self.title) - {"is", "has"}) and own <= words

    def marks_links(self) -> bool:
        """Whether it says, by 1 and 0, which of the rows are links."""
        follows_unnamed = self.follows_ends and not self.title and len(self.cells) > 2 and all(self.cells)
        return (follows_unnamed or self.is_named_by(_LINK_WORDS)) and set(self.values()) <= {0, 1}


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
        marks = [column for column in columns if column.marks_links()]
        used = next(iter(named or [column for column in columns if column.follows_ends] or marks), None)
        unused = [column for column in columns if column is not used and column not in marks]
        weights, notes = np.ones(len(self.rows)), []
        for column in columns:
            if column not in unused:
                weights *= (values := self._numbers_in(column))
                if unlinked := self._rows_at_zero(values):
                    notes.append(f"{lines_of(unlinked)} no link, for the 0 in {column.description}.")
        for column in unused:
            if not used or column.is_named_by(_STATE_WORDS if named else _STATE_WORDS | _SWITCH_WORDS):
                self._check_is_no_switch(column, weights)
        topology = self._weighted_by(weights, used).with_notes(*notes)
        for column in columns:
            if column not in unused:
                self._check_is_filled(column)
            elif not used:
                self._check_is_no_mixing_matrix(column, topology)
        if not unused:
            return topology
        remedy = "" if used else " A column of weights must be called `weight`."
        return topology.with_notes(f"Not used: {', '.join(column.description for column in unused)}.{remedy}")

    def _check_is_not_undirected(self, columns: list[Column]) -> None:
        """Refuse the edges that Gephi, in a column for their type, marks as leading both ways."""
        for column in columns:
            for row, cell in zip(self.rows, column.cells, strict=True):
                if cell.lower() in ("undirected", "mutual"):
                    raise TopologyError(
                        f"{shown(row)} is marked as {cell}, but for push-sum a row leads one way. "
                        f"Write a row for each direction, and remove {column.description}."
                    )

    def _numbers_in(self, column: Column) -> np.ndarray:
        if None in (values := column.values()):
            at = values.index(None)
            raise TopologyError(
                f"Line {self.rows[at].line} has {column.cells[at]!r} where a weight belongs. Write a number, remove "
                "the column, or name the columns in a header with `source` and `target`."
            )
        return np.array(values)

    def _weighted_by(self, weights: np.ndarray, column: Column | None) -> Topology:
        matrix, notes = self._matrix(weights), []
        if (matrix.data != 1).any():
            if not self.request.directed and (given := from_edge_weights(matrix, self.request.name, self.node_names)):
                return given
            notes = [UNUSED_WEIGHTS if self.request.directed else REPLACED_WEIGHTS]
        is_certain = column and (names_weight(column.title) or column.marks_links())
        if column and not is_certain and (zeros := self._rows_at_zero(self._numbers_in(column))):
            raise _doubt(column, zeros[0])
        return self._from(matrix != 0).with_notes(*notes)

    def _check_is_no_switch(self, column: Column, weights: np.ndarray) -> None:
        """Refuse a column of another name whose zeros, or whose two words, may well mean that there is no link."""
        values, words = column.values(), words_in(column.title)
        if None in values:
            if column.is_named_by(_STATE_WORDS) and len(set(column.cells)) == 2:
                raise TopologyError(
                    f"It is unclear whether {column.description} says which rows are links. "
                    "Call it `connected` and write 1 or 0 on every row, or remove it."
                )
        elif (any(values) or column.is_named_by(_STATE_WORDS)) and not words & _NUMBERING_WORDS:
            zeros = self._rows_at_zero(np.where(weights == 0, 1, np.array(values)))
            if zeros and (self._lists_every_pair() or "weight" in words or words - {"is"} <= _SWITCH_WORDS):
                raise _doubt(column, zeros[0])

    def _check_is_filled(self, column: Column) -> None:
        """Refuse an empty cell that may mean no link, as it does in a matrix."""
        empty = self._rows_at_zero(np.array(list(map(bool, column.cells))))
        if empty and (column.marks_links() or self._lists_every_pair()):
            raise UnclearWeightsError(
                f"{shown(empty[0])} has nothing in {column.description}, so it may or may not be a link. Write 1 or 0."
            )

    def _check_is_no_mixing_matrix(self, column: Column, topology: Topology) -> None:
        if self.request.directed or None in (values := column.values()):
            return
        try:
            given = self._from(self._matrix(np.array(values)))
        except TopologyError:
            return
        if abs(given.matrix() - topology.matrix()).max() > TOLERANCE and not set(values) <= {0, 1}:
            raise UnclearWeightsError(
                f"The numbers in {column.description} form a mixing matrix. "
                "Call that column `weight` to mix by them, or remove it."
            )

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
