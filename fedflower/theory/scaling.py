"""How the two modes scale with the fleet: participation, collapse, hardware and matched bandwidth."""

import math
from statistics import linear_regression

from fedflower.theory.bounds import check_c, topology_factor
from fedflower.topologies import Topology, build, monotone_kappa

COLLAPSE_SIZES = (64, 256, 1024)


def best_participation(clients: int, c: float = 0.5) -> float:
    """n* ~ m^((1 + c)/(1 + 2c)) clients per round: a scaling law, not a tuned value."""
    check_c(c)
    return clients ** ((1 + c) / (1 + 2 * c))


def hardware_threshold(connections: int, server_factor: float, c: float = 0.5) -> float:
    """(rho N_D)^((1 + 2c)/(1 + c)): the largest fleet whose n* the server can serve."""
    check_c(c)
    return (server_factor * connections) ** ((1 + 2 * c) / (1 + c))


def centralized_wins(clients: int, connections: int, server_factor: float, c: float = 0.5) -> bool:
    """The hardware rule. False means inconclusive, not that gossip wins."""
    return clients <= hardware_threshold(connections, server_factor, c) * (1 + 1e-12)


def collapse_slope(kind: str, c: float = 0.5, *, seed: int = 0, degree: int = 4, rewiring: float = 0.1) -> float:
    """The slope of ln F against ln m. Above 0 the kind collapses: more clients make its bound worse."""
    check_c(c)
    factors = []
    for size in COLLAPSE_SIZES:
        topology = build(kind, size, seed=seed, degree=degree, rewiring=rewiring)
        factors.append(topology_factor(size, monotone_kappa(topology.lambda_, 1 - c)))
    return linear_regression([math.log(size) for size in COLLAPSE_SIZES], [math.log(f) for f in factors]).slope


def collapse_verdict(slope: float | None) -> str:
    if slope is None:
        return "undecided: one graph does not show how its kind scales"
    trend = "collapses: the bound worsens" if slope > 0 else "no collapse: the bound improves"
    return f"{trend} as clients join (slope {slope:+.2f})"


def matched_clients(kind_or_topology: str | Topology, num_clients: int) -> int:
    """FedAvg's clients per round at the bandwidth of one gossip client: its neighbours and itself.

    The exponential graphs pair with ceil(log2 m), as in the paper. Each further mixing step adds the neighbours again.
    """
    topology = build(kind_or_topology, num_clients) if isinstance(kind_or_topology, str) else kind_or_topology
    if topology.name in ("exp", "exp-directed"):
        matched = topology.steps * (num_clients - 1).bit_length()
    else:
        matched = topology.steps * topology.degree + 1
    return max(1, min(matched, num_clients))
