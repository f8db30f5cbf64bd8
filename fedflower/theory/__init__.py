"""What the stability theory says about centralized and decentralized training. docs/theory.md has the formulas."""

from fedflower.theory.advice import Advice, Option, advise
from fedflower.theory.bounds import (
    Constants,
    StabilityBound,
    Training,
    fedavg_bound,
    fedavg_excess_risk,
    gossip_bound,
    gossip_excess_risk,
    topology_factor,
)
from fedflower.theory.scaling import (
    best_participation,
    centralized_wins,
    collapse_slope,
    collapse_verdict,
    hardware_threshold,
    matched_clients,
)

__all__ = [
    "Advice",
    "Constants",
    "Option",
    "StabilityBound",
    "Training",
    "advise",
    "best_participation",
    "centralized_wins",
    "collapse_slope",
    "collapse_verdict",
    "fedavg_bound",
    "fedavg_excess_risk",
    "gossip_bound",
    "gossip_excess_risk",
    "hardware_threshold",
    "matched_clients",
    "topology_factor",
]
