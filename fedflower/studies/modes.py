"""The runs of `fedflower compare`: gossip on each topology, and FedAvg at 1x and 2x its bandwidth."""

from collections.abc import Sequence
from typing import Any

from fedflower.config import Config
from fedflower.strategies import FedAvg, Gossip
from fedflower.studies.expansion import Study, expand
from fedflower.studies.tuning import Choices


def gossip_on(topology: str, config: Config | None = None) -> dict[str, Any]:
    """The config on this graph, with its own strategy if that gossips."""
    return {"strategy": config.strategy if config and config.traits.uses_graph else Gossip.name, "topology": topology}


def centralized(config: Config) -> dict[str, Any]:
    """The config without a graph, with its own strategy if that is centralized."""
    return {"strategy": config.strategy if config.traits.is_centralized else FedAvg.name}


def comparison_study(config: Config, topologies: Sequence[str], seeds: int, tune: Choices | None = None) -> Study:
    """The seed decides the split and the first model, so all modes of one seed share both."""
    modes: list[dict[str, Any]] = []
    for topology in topologies:
        matched = ({**centralized(config), "clients-per-round": f"{factor}x {topology}"} for factor in (1, 2))
        modes += [gossip_on(topology, config), *matched]
    seed_axis = [{"seed": config.seed + offset} for offset in range(seeds)]
    return expand("Centralized or decentralized", config.to_dict(), [seed_axis, modes], tune=tune)
