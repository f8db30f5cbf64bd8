"""Graphs whose links may lead one way only, for push-sum."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array

from .checks import TopologyError
from .mixing import Directed
from .topology import Topology

_SMALL_MASS = 0.1
_MASS_ROUNDS = 200


def from_links(links: csr_array, name: str, names: Sequence[str]) -> Topology:
    """The graph in which i sends to j where `links[i, j]` is not 0, with equal shares for itself and each hearer."""
    hears = csr_array((links.T != 0) + eye_array(len(names), dtype=bool), dtype=np.float64)
    _check_strongly_connected(hears, names)
    shares = csr_array(hears @ diags_array(1 / hears.sum(axis=0)))
    return Topology(name, Directed(shares), tuple(names), (_direction(hears, names), *_small_mass(shares, names)))


def _check_strongly_connected(hears: csr_array, names: Sequence[str]) -> None:
    from scipy.sparse.csgraph import connected_components

    count, part_of = connected_components(hears, connection="strong")
    if count > 1:
        receivers, senders = (part_of[nodes] for nodes in hears.nonzero())
        closed = part_of == np.setdiff1d(part_of, senders[senders != receivers])[0]  # no link leaves it
        raise TopologyError(
            f"The graph is not strongly connected: no path leads from node {names[closed.argmax()]!r} to node "
            f"{names[closed.argmin()]!r}. Push-sum needs one from every node to every other. An edge leads only from "
            "its source to its target, so write a link that goes both ways twice."
        )


def _direction(hears: csr_array, names: Sequence[str]) -> str:
    receivers, senders = (hears > hears.T).nonzero()
    if not len(senders):
        return "Every link leads both ways."
    return (
        f"Of {hears.nnz - len(names):,} links, {len(senders):,} have no way back. For example, "
        f"{names[senders[0]]!r} sends to {names[receivers[0]]!r}."
    )


def _small_mass(shares: csr_array, names: Sequence[str]) -> list[str]:
    mass = np.ones(len(names))
    for _ in range(_MASS_ROUNDS):
        mass = shares @ mass
    if mass.min() >= _SMALL_MASS:
        return []
    return [
        f"Node {names[int(mass.argmin())]!r} hears so little that its mass falls to {mass.min():.2g}, and "
        "push-sum divides its steps by that. If training diverges, give it more senders, or lower the learning rate."
    ]
