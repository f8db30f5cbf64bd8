"""What a mixing matrix must satisfy, and the limits on its size."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

MAX_NODES = 20_000
MAX_EDGES = 2_000_000
TOLERANCE = 1e-9


class TopologyError(ValueError):
    """A graph cannot be used for gossip. The message names the row or node, and the remedy."""


class UnclearWeightsError(TopologyError):
    """The links are sound, but the numbers beside them have two meanings. No other reading may take their place."""


def check_size(num_nodes: int, num_edges: int = 0) -> None:
    if not 1 <= num_nodes <= MAX_NODES:
        raise TopologyError(f"The graph has {num_nodes:,} nodes. Use between 1 and {MAX_NODES:,}.")
    if num_edges > MAX_EDGES:
        raise TopologyError(
            f"The graph has {num_edges:,} edges, and the limit is {MAX_EDGES:,}. Use fewer, or the kind `full`."
        )


def check_mixing_matrix(matrix: csr_array, names: Sequence[str]) -> None:
    """Require a non-negative, symmetric, doubly stochastic, connected matrix with eigenvalues in (-1, 1]."""
    check_entries(matrix, names)
    sums = matrix.sum(axis=1)
    if len(wrong := np.flatnonzero(abs(sums - 1) > TOLERANCE)):
        raise TopologyError(
            f"The row of node {names[wrong[0]]!r} sums to {sums[wrong[0]]:.10g}. Make every row sum to 1, "
            "or write only 0 and 1 to have the weights chosen for you."
        )
    check_connected(matrix, names)
    if not matrix.diagonal().any() and _is_bipartite(matrix):
        raise TopologyError(
            f"Models would swap between node {names[0]!r} and its neighbours for ever, and never agree "
            "(an eigenvalue is -1). Give the nodes some weight on the diagonal."
        )


def check_entries(matrix: csr_array, names: Sequence[str]) -> None:
    """Require finite, non-negative, symmetric entries."""
    entries = matrix.tocoo()
    if len(wrong := np.flatnonzero(~np.isfinite(entries.data) | (entries.data < 0))):
        row, column = entries.row[wrong[0]], entries.col[wrong[0]]
        raise TopologyError(
            f"The row of node {names[row]!r} has {entries.data[wrong[0]]:g} for node {names[column]!r}. "
            "Weights must be finite, and 0 or more."
        )
    rows, columns = (abs(matrix - matrix.T) > TOLERANCE).nonzero()
    if len(rows):
        row, column = rows[0], columns[0]
        raise TopologyError(
            f"The graph is not symmetric: node {names[row]!r} has {matrix[row, column]:.10g} for node "
            f"{names[column]!r}, which has {matrix[column, row]:.10g} for it. Make both directions equal. "
            "Only push-sum takes links that lead one way."
        )


def check_connected(matrix: csr_array, names: Sequence[str]) -> None:
    from scipy.sparse.csgraph import connected_components

    count, part_of = connected_components(matrix, directed=False)
    if count > 1:
        in_largest = part_of == np.bincount(part_of).argmax()
        raise TopologyError(
            f"The graph is disconnected, in {count} parts: no path leads from node {names[in_largest.argmin()]!r} "
            f"to node {names[in_largest.argmax()]!r}. Add edges that join the parts."
        )


def _is_bipartite(matrix: csr_array) -> bool:
    from scipy.sparse.csgraph import dijkstra

    side = dijkstra(matrix, indices=0, unweighted=True) % 2
    rows, columns = matrix.nonzero()
    return bool((side[rows] != side[columns]).all())
