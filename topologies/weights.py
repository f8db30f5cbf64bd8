"""Topologies from any graph or matrix."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csr_array, diags_array, issparse

from .checks import (
    TOLERANCE,
    TopologyError,
    UnclearWeightsError,
    check_connected,
    check_entries,
    check_mixing_matrix,
    check_size,
)
from .directed import from_links
from .mixing import Sparse
from .topology import Topology, numbered

if TYPE_CHECKING:
    import networkx as nx

# Thirds typed as 0.33 leave a row 0.01 short.
_ROUNDING = 0.0101
REPLACED_WEIGHTS = "The edge weights do not form a mixing matrix, so Metropolis-Hastings weights replace them."
UNUSED_WEIGHTS = "The weights are not used: each client sends equal shares."


def metropolis_hastings(adjacency: Any) -> csr_array:
    """The matrix with 1 / (1 + max(d_i, d_j)) on edges, and each row's rest on the diagonal. Loops are ignored."""
    size = adjacency.shape[0]
    rows, columns = csr_array(adjacency).nonzero()
    rows, columns = rows[rows != columns], columns[rows != columns]
    share = 1 / (1 + np.bincount(rows, minlength=size))
    weights = np.minimum(share[rows], share[columns])
    # Unlike 1 - sum(weights), this is bit-equal to the edge weights on a regular graph.
    diagonal = share + np.bincount(rows, share[rows] - weights, minlength=size)
    return csr_array(csr_array((weights, (rows, columns)), shape=(size, size)) + diags_array(diagonal))


def from_matrix(
    array: Any, *, name: str = "matrix", node_names: Sequence[str] | None = None, directed: bool = False
) -> Topology:
    """The topology of a matrix. One of 0s and 1s gets Metropolis-Hastings weights; any other is used as given.

    With `directed`, a 1 means that the row's node sends to the column's.
    """
    matrix = _square(array)
    names = numbered(matrix.shape[0]) if node_names is None else tuple(node_names)
    if len(names) != matrix.shape[0]:
        raise TopologyError(f"There are {len(names)} names for {matrix.shape[0]} nodes. Give one each.")
    if directed:
        return _from_directed_matrix(matrix, name, names)
    check_entries(matrix, names)
    if (matrix.data == 1).all():
        check_connected(matrix, names)
        return Topology(name, Sparse(metropolis_hastings(matrix)), names)

    notes: tuple[str, ...] = ()
    shortfall = 1 - matrix.sum(axis=1)
    worst = abs(shortfall).max()
    if TOLERANCE < worst <= _ROUNDING and (matrix.diagonal() + shortfall >= 0).all():
        # Left as they are, rounded weights would shrink or grow every model in every round.
        matrix = csr_array(matrix + diags_array(shortfall))
        notes = (f"The weights are rounded: the diagonal moves by up to {worst:.2g}, so that each row sums to 1.",)
    check_mixing_matrix(matrix, names)
    return Topology(name, Sparse(matrix), names, notes)


def _from_directed_matrix(matrix: csr_array, name: str, names: Sequence[str]) -> Topology:
    if (matrix.data == 1).all():
        return from_links(matrix, name, names)
    if (abs(matrix - matrix.T) > TOLERANCE).nnz:
        raise TopologyError(
            "In a matrix of weights, a row may list what its node sends or what it receives. Write only 0 and 1, "
            "with a 1 where the row's node sends to the column's."
        )
    from_matrix(matrix, node_names=names)  # any other table of numbers is more likely an edge list
    return from_links(matrix, name, names).with_notes(UNUSED_WEIGHTS)


def from_edge_weights(weights: csr_array, name: str, names: Sequence[str]) -> Topology | None:
    """The topology whose mixing matrix the weights are, or None where they measure something else, such as delay.

    Weights that may be either are refused, since replacing them would change the experiment.
    """
    try:
        return from_matrix(weights, name=name, node_names=names)
    except TopologyError as error:
        flaw = error
    loops = weights.diagonal()
    has_own_shares = ((loops > 0) & (loops < 1)).any() and abs(weights).max() <= 1
    leaves_own_shares = (weights.data >= 0).all() and weights.sum(axis=1).max() <= 1 + _ROUNDING
    if not (has_own_shares or leaves_own_shares):
        return None
    standard = from_matrix(weights != 0, name=name, node_names=names).matrix()
    if not loops.any() and abs(standard - diags_array(standard.diagonal()) - weights).max() <= _ROUNDING / 2:
        return None  # both meanings give one matrix
    raise UnclearWeightsError(
        f"The weights look like a mixing matrix, but are none. {flaw} A node's own share is an edge to itself. "
        "If they are something else, such as latencies, remove them, or give them another name than `weight`."
    )


def from_graph(graph: "nx.Graph", *, name: str = "graph", directed: bool = False) -> Topology:
    """The topology of a networkx graph, with Metropolis-Hastings weights unless its own form a mixing matrix.

    Integer nodes become clients in rising order, and any others in the graph's own order. With `directed`,
    an edge of a DiGraph leads from the sender to the receiver, and one of a Graph leads both ways.
    """
    import networkx as nx

    if not isinstance(graph, nx.Graph):
        raise TopologyError(f"Expected a networkx graph, not {type(graph).__name__}.")
    check_size(len(graph), graph.number_of_edges() // (2 if graph.is_directed() else 1))
    nodes = sorted(graph) if all(isinstance(node, int | np.integer) for node in graph) else list(graph)
    names = [str(node) for node in nodes]

    notes: tuple[str, ...] = ()
    if any(weight != 1 for *_, weight in graph.edges(data="weight", default=1)):
        weights = None if directed else _numeric_weights(graph, nodes)
        if weights is not None and (given := from_edge_weights(weights, name, names)):
            return given
        notes = (UNUSED_WEIGHTS if directed else REPLACED_WEIGHTS,)
        graph = graph.copy()
        graph.remove_edges_from([edge for *edge, weight in graph.edges(data="weight") if weight == 0])
    links = nx.to_scipy_sparse_array(graph, nodes, weight=None) != 0
    return from_matrix(links, name=name, node_names=names, directed=directed).with_notes(*notes)


def _numeric_weights(graph: "nx.Graph", nodes: Sequence[Any]) -> csr_array | None:
    import networkx as nx

    try:
        return nx.to_scipy_sparse_array(graph, nodes, dtype=float)
    except (ValueError, TypeError):
        return None


def _square(array: Any) -> csr_array:
    try:
        array = array if issparse(array) else np.asarray(array)
    except ValueError:
        raise TopologyError("The matrix has rows of different lengths. Give it a column per node.") from None
    if array.dtype.kind not in "biuf":
        raise TopologyError(f"The matrix holds {array.dtype} values. It must hold real numbers.")
    if array.ndim != 2 or array.shape[0] != array.shape[1]:
        raise TopologyError(f"The matrix has shape {array.shape}. It must be square, with a row and column per node.")
    entries = array.count_nonzero() if issparse(array) else np.count_nonzero(array)
    check_size(array.shape[0], int(entries - np.count_nonzero(array.diagonal())) // 2)
    matrix = csr_array(array.astype(np.float32) if array.dtype == np.float16 else array, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix
