"""What every reader of a graph file is asked for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..topology import Topology
from ..weights import from_matrix


class Request(NamedTuple):
    """The name of the graph, and whether its links lead one way."""

    name: str
    directed: bool = False

    def from_matrix(self, array: Any, node_names: Sequence[str] | None = None) -> Topology:
        return from_matrix(array, name=self.name, node_names=node_names, directed=self.directed)
