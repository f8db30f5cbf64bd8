"""The runs of `fedflower compare`: gossip on each topology, and FedAvg at 1x and 2x its bandwidth."""

from collections.abc import Sequence
from typing import Any

from fedflower.config import Config
from fedflower.studies.grid import Study, expand


def gossip_on(topology: str) -> dict[str, Any]:
    return {"strategy": "gossip", "topology": topology}


def comparison_study(config: Config, topologies: Sequence[str], seeds: int) -> Study:
    """The seed decides the split and the first model, so all modes of one seed share both."""
    modes: list[dict[str, Any]] = []
    for topology in topologies:
        matched = ({"strategy": "fedavg", "clients-per-round": f"{factor}x {topology}"} for factor in (1, 2))
        modes += [gossip_on(topology), *matched]
    seed_axis = [{"seed": config.seed + offset} for offset in range(seeds)]
    return Study("Centralized or decentralized", expand(config.to_dict(), [seed_axis, modes]))
