"""Rank the modes and graphs for one fleet."""

import math
from dataclasses import dataclass

from fedflower.strategies import FedAvg, Gossip
from fedflower.theory.bounds import (
    Constants,
    StabilityBound,
    Training,
    check_range,
    fedavg_bound,
    fedavg_excess_risk,
    gossip_bound,
    gossip_excess_risk,
)
from fedflower.theory.scaling import (
    best_participation,
    centralized_wins,
    collapse_slope,
    collapse_verdict,
    hardware_threshold,
)
from fedflower.topologies import KINDS, MAX_NODES, build, monotone_kappa

_RANDOM_KINDS = ("random-regular", "small-world")
_DIRECTED_KINDS = ("exp-directed", "one-peer-exp")
# Beyond this degree a random graph's kappa is already near its minimum.
_MAX_RANDOM_DEGREE = 16


@dataclass(frozen=True)
class Option:
    """One way to train. `settings` are run-config keys, and `connections` those of the busiest machine."""

    name: str
    settings: dict[str, int | str]
    connections: int
    fits: bool
    proven: bool
    bound: StabilityBound
    excess_risk: float
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class Advice:
    """`options` come best first: those that fit, those that a theorem covers, then by excess-risk order."""

    centralized_wins: bool
    verdict: str
    best_participation: float
    hardware_threshold: float
    options: tuple[Option, ...]


def advise(training: Training, connections: int, server_factor: float, constants: Constants) -> Advice:
    """Advice for clients that each sustain `connections` links, and a server with `server_factor` times as many."""
    check_range("clients", training.clients, 1, MAX_NODES)
    check_range("connections", connections, 1)
    check_range("server_factor", server_factor, 0)
    capacity = math.floor(connections * server_factor + 1e-9)
    best = best_participation(training.clients, constants.c)
    options = [_fedavg(training, constants, capacity, best)]
    if options[0].connections < training.clients:
        options.append(_all_clients(training, constants, capacity))
    options += [_gossip(kind, training, constants, connections) for kind in KINDS]
    options.sort(key=lambda option: (not option.fits, not option.proven, option.excess_risk))

    wins = centralized_wins(training.clients, connections, server_factor, constants.c)
    need = f"the best participation for {training.clients:,} clients is of the order of {best:.1f} per round"
    if wins:
        verdict = f"Centralized: the server sustains {capacity:,} connections, and {need}."
    elif capacity == 0:
        verdict = "Gossip: the server cannot sustain one connection."
    else:
        verdict = (
            f"Inconclusive: the server sustains only {capacity:,} connections, and {need}. The bounds favour FedAvg "
            "at any participation, so they cannot settle this. Measure it with `fedflower recommend`."
        )
    threshold = hardware_threshold(connections, server_factor, constants.c)
    return Advice(wins, verdict, best, threshold, tuple(options))


def _fedavg(training: Training, constants: Constants, capacity: int, best: float) -> Option:
    active = max(1, min(capacity, round(best)))
    if capacity == 0:
        reason = "needs a server"
    elif active < round(best):
        reason = f"the server holds it below the best participation, about {round(best)}"
    else:
        reason = "reaches the best participation, which is a scaling law and not a tuned value"
    return Option(
        name=f"fedavg, {active} per round",
        settings={"strategy": FedAvg.name, "clients-per-round": active},
        connections=active,
        fits=capacity > 0,
        proven=True,
        bound=fedavg_bound(constants, training, active),
        excess_risk=fedavg_excess_risk(constants, training, active),
        reasons=(reason,),
    )


def _all_clients(training: Training, constants: Constants, capacity: int) -> Option:
    clients = training.clients
    if capacity >= clients:
        reason = "uses every client's images in every round, which often pays in a small fleet"
    else:
        reason = f"needs {clients:,} connections on the server, which has {capacity:,}"
    return Option(
        name=f"fedavg, all {clients} per round",
        settings={"strategy": FedAvg.name, "clients-per-round": clients},
        connections=clients,
        fits=capacity >= clients,
        proven=True,
        bound=fedavg_bound(constants, training, clients),
        excess_risk=fedavg_excess_risk(constants, training, clients),
        reasons=(reason,),
    )


def _gossip(kind: str, training: Training, constants: Constants, connections: int) -> Option:
    # A random graph spends the connections that there are; an even degree exists for any fleet.
    degree = max(4, min(connections, _MAX_RANDOM_DEGREE) // 2 * 2)
    topology = build(kind, training.clients, degree=degree)
    kappa = monotone_kappa(topology.lambda_, 1 - constants.c)
    fits = topology.degree <= connections
    settings: dict[str, int | str] = {"strategy": Gossip.name, "topology": kind}
    if kind in _RANDOM_KINDS:
        settings["topology-degree"] = degree

    if fits:
        reasons = [f"spectral gap {topology.spectral_gap:.2g}"]
        reasons.append(collapse_verdict(collapse_slope(kind, constants.c, degree=degree)))
    else:
        reasons = [f"needs {topology.degree:,} connections on one client, which has {connections:,}"]
    if kind in _DIRECTED_KINDS:
        reasons.append("directed, so outside the theorem")
    return Option(
        name=f"gossip on {kind}",
        settings=settings,
        connections=topology.degree,
        fits=fits,
        proven=kind not in _DIRECTED_KINDS,
        bound=gossip_bound(constants, training, kappa),
        excess_risk=gossip_excess_risk(constants, training, kappa),
        reasons=tuple(reasons),
    )
