"""Tables with an edge per row, once it is settled which columns hold the edge's ends."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedflower.base.tables import Row, column

from ..checks import TopologyError, check_size
from ..topology import Topology
from .cells import node_keys, whole_number
from .edge_weights import Column, Links
from .request import Request
from .rows import shown, usual_width
from .titles import names_index

_NO_NODE = re.compile(
    r"nan|-?inf|#?n/a|<na>|null|none|[-<>=:\u2013\u2014\u2192\u2194]+|\?+|#[a-z/0]+[!?]", re.IGNORECASE
)


@dataclass(frozen=True)
class EdgeList:
    """One way to read rows as edges. Each links both ways, unless a directed graph is requested."""

    rows: Sequence[Row]
    source: int = 0
    target: int = 1
    titles: Sequence[str] = ()
    """The columns' names, where the file gives them."""
    ends_are_named: bool = False
    """Where the ends have no names, the column after them can only be a weight."""

    @cached_property
    def ends(self) -> tuple[list[str], list[str]]:
        return column(self.rows, self.source), column(self.rows, self.target)

    def is_simple(self) -> bool:
        """Whether no edge is a loop, and none is written twice in one direction."""
        edges = list(zip(*self.ends, strict=True))
        return len(set(edges)) == len(edges) and all(source != target for source, target in edges)

    def describe(self, position: int) -> str:
        title = self.title(position)
        return f"column {position + 1}" + (f" ({title[:40]!r})" if title else "")

    def topology(self, request: Request) -> Topology:
        """The graph, in which numbered nodes are clients in rising order, and named ones in sorted order."""
        if not self.rows:
            raise TopologyError("The file has a header but no edges. Write an edge per line below it.")
        width = max(usual_width(self.rows), len(self.titles))
        for row, source, target in zip(self.rows, *self.ends, strict=True):
            if not (source and target) or any(row.cells[width:]):
                raise TopologyError(
                    f"{shown(row)} is not an edge like the others. Write two nodes on it, or remove it. "
                    "If each row lists a node and its neighbours, end the file's name in .adjlist."
                )
        others = [
            Column(self.title(at), self.describe(at), cells, at == self.target + 1 and not self.ends_are_named)
            for at in range(width)
            if at not in (self.source, self.target) and not self._is_index(at) and any(cells := column(self.rows, at))
        ]
        return Links(request, self.rows, *self._nodes()).topology(others)

    def _nodes(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        labels = dict.fromkeys(label for edge in zip(*self.ends, strict=True) for label in edge)
        self._check_labels(labels)
        node_of = node_keys(labels)
        nodes = sorted(set(node_of.values()), key=_natural_order)
        check_size(len(nodes))
        _check_numbering(nodes)
        position = {node: at for at, node in enumerate(nodes)}
        sources, targets = (np.array([position[node_of[label]] for label in end]) for end in self.ends)
        return list(map(str, nodes)), sources, targets

    def _check_labels(self, labels: dict[str, None]) -> None:
        """Catch a damaged cell before it becomes a node, since any text would do as one."""
        words = [label for label in labels if whole_number(label) is None]
        for label in words:
            is_lone = len(words) == 1 and len(self.rows) > 1
            remark = re.search(r"\s+#(\s+[^\W\d])?", label)
            if _NO_NODE.fullmatch(label) or is_lone or (remark and (remark[1] or label[: remark.start()] in labels)):
                line = next(row.line for row, *ends in zip(self.rows, *self.ends, strict=True) if label in ends)
                raise TopologyError(
                    f"Line {line} has {label!r}, which does not look like the other nodes. Mend it, or remove the line."
                )

    def title(self, position: int) -> str:
        return self.titles[position] if position < len(self.titles) else ""

    def _is_index(self, position: int) -> bool:
        return position < min(self.source, self.target) and names_index(self.title(position))


def _check_numbering(nodes: list[int | str]) -> None:
    if isinstance(first := nodes[0], int) and first <= 1:
        for expected, node in enumerate(nodes, start=first):
            if node != expected:
                raise TopologyError(
                    f"Nodes count from {first} to {nodes[-1]}, but node {expected} has no edge. "
                    "Link it, or number the nodes without gaps."
                )


def _natural_order(node: int | str) -> tuple[list[str], str]:
    # Not natsort, which orders accented names in another way than the graphs of stored runs have them.
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", str(node).lower())], str(node)
