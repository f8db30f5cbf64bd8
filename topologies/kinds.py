"""The built-in graphs. A new kind is one function and one line in a table."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array

from .checks import TopologyError, check_size
from .mixing import Circulant, Sparse
from .topology import Topology, numbered
from .weights import from_graph, metropolis_hastings

if TYPE_CHECKING:
    import networkx as nx

_Built = tuple[Circulant | Sparse, tuple[str, ...]]
_ATTEMPTS = 100


def build(kind: str, num_clients: int, *, seed: int = 0, degree: int = 4, rewiring: float = 0.1) -> Topology:
    """Build one of `KINDS`. `seed` and `degree` shape both random kinds, and `rewiring` only `small-world`."""
    if kind not in KINDS:
        raise TopologyError(f"Unknown kind {kind!r}. Choose from {', '.join(KINDS)}.")
    check_size(num_clients)
    if kind in _FIXED:
        mixing, notes = _FIXED[kind](num_clients)
    elif degree >= num_clients - 1:
        mixing, _ = _full(num_clients)
        notes = (f"With {num_clients} clients, degree {degree} links everyone: this is the full graph.",)
    elif degree < 2:
        raise TopologyError(f"Degree {degree} cannot connect {num_clients} clients. Use degree 2 or more.")
    else:
        check_size(num_clients, num_clients * degree // 2)
        mixing, notes = from_graph(_RANDOM[kind](num_clients, degree, rewiring, seed)).mixing, ()
    return Topology(kind, mixing, numbered(num_clients), notes)


def _equal_weights(shape: tuple[int, ...], offsets: Iterable[int | tuple[int, int]]) -> np.ndarray:
    """A kernel with equal weights on self and each distinct offset: Metropolis-Hastings on a regular graph."""
    kernel = np.zeros(shape)
    kernel.flat[0] = 1
    for offset in offsets:
        kernel[tuple(np.mod(offset, shape))] = 1
    return kernel / kernel.sum()


def _both_ways(size: int, hops: list[int]) -> Circulant:
    return Circulant([_equal_weights((size,), hops + [-hop for hop in hops])])


def _powers_of_two(size: int) -> list[int]:
    return [2**exponent for exponent in range((size - 1).bit_length())]


def _ring(size: int) -> _Built:
    return _both_ways(size, [1]), ()


def _grid(size: int) -> _Built:
    rows = max(divisor for divisor in range(1, math.isqrt(size) + 1) if size % divisor == 0)
    if rows >= 3:
        return Circulant([_equal_weights((rows, size // rows), [(0, 1), (0, -1), (1, 0), (-1, 0)])]), ()
    hop = round(math.sqrt(size))
    note = f"{size} clients fill no torus with sides of 3 or more, so neighbours lie 1 and {hop} away on a ring."
    return _both_ways(size, [1, hop]), (note,)


def _exp(size: int) -> _Built:
    return _both_ways(size, _powers_of_two(size)), ()


def _exp_directed(size: int) -> _Built:
    note = "This graph is directed, so it lies outside the stability theorem, which needs a symmetric matrix."
    return Circulant([_equal_weights((size,), _powers_of_two(size))]), (note,)


def _one_peer_exp(size: int) -> _Built:
    note = (
        "This graph is directed and changes with each step, so it lies outside the stability theorem. "
        "Its lambda bounds the mean contraction per step over a cycle."
    )
    return Circulant([_equal_weights((size,), [hop]) for hop in _powers_of_two(size) or [0]]), (note,)


def _star(size: int) -> _Built:
    spokes = csr_array((np.ones(size - 1), (np.zeros(size - 1, int), np.arange(1, size))), shape=(size, size))
    return Sparse(metropolis_hastings(spokes + spokes.T)), ()


def _full(size: int) -> _Built:
    return Circulant([np.full(size, 1 / size)]), ()


def _random_regular(size: int, degree: int, rewiring: float, seed: int) -> "nx.Graph":
    import networkx as nx

    if size * degree % 2:
        raise TopologyError(f"No graph gives each of {size} clients {degree} neighbours. Use an even degree.")
    if degree == 2:
        # The connected 2-regular graphs are the rings, and a random draw is seldom connected.
        return nx.cycle_graph(np.random.default_rng(seed).permutation(size).tolist())
    if degree > size // 2:
        # Drawing a dense regular graph directly can take for ever. One this dense is always connected.
        return nx.complement(nx.random_regular_graph(size - 1 - degree, size, seed))
    for attempt in range(_ATTEMPTS):
        if nx.is_connected(graph := nx.random_regular_graph(degree, size, seed * _ATTEMPTS + attempt)):
            return graph
    raise TopologyError(f"{_ATTEMPTS} draws gave no connected graph. Raise the degree.")


def _small_world(size: int, degree: int, rewiring: float, seed: int) -> "nx.Graph":
    import networkx as nx

    if degree % 2:
        raise TopologyError(f"A small world starts with equally many neighbours on each side: {degree} must be even.")
    if not 0 <= rewiring <= 1:
        raise TopologyError(f"The rewiring chance {rewiring} must lie between 0 and 1.")
    try:
        return nx.connected_watts_strogatz_graph(size, degree, rewiring, tries=_ATTEMPTS, seed=seed)
    except nx.NetworkXError:
        raise TopologyError(f"{_ATTEMPTS} draws gave no connected graph. Raise the degree, or rewire less.") from None


_FIXED: dict[str, Callable[[int], _Built]] = {
    "ring": _ring,
    "grid": _grid,
    "exp": _exp,
    "exp-directed": _exp_directed,
    "star": _star,
    "full": _full,
    "one-peer-exp": _one_peer_exp,
}
_RANDOM: dict[str, Callable[[int, int, float, int], "nx.Graph"]] = {
    "random-regular": _random_regular,
    "small-world": _small_world,
}
KINDS = (*_FIXED, *_RANDOM)
