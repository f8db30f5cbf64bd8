"""Flower strategies that stream: memory does not grow with the number of clients.

They need numpy and Flower only, and work with any ClientApp. Import them as `fedflower.strategies`.
"""

from .arrays import Average, Layout, Model, defect, from_record, to_record
from .base import RoundStrategy
from .cyclic import CyclicTransfer
from .exchange import DROPPED_OUT, Exchange, QuorumError, Traffic, Update
from .fedavg import FedAvg, sample_size
from .fleet import Fleet, FleetError
from .gossip import Gossip
from .messages import ReplyWriter, clients_of, slot_key, starting_model
from .pfedla import PFedLA
from .store import DamagedStoreError, ModelFile, ModelStore
from .traits import Traits
from .windowed_grid import WindowedGrid

STRATEGIES: dict[str, type[RoundStrategy]] = {kind.name: kind for kind in (FedAvg, Gossip, CyclicTransfer, PFedLA)}
AGGREGATORS = ("mean",)
CODECS = ("none",)


def strategy_class(name: str) -> type[RoundStrategy]:
    return STRATEGIES[name]


__all__ = [
    "DROPPED_OUT",
    "STRATEGIES",
    "Average",
    "CyclicTransfer",
    "DamagedStoreError",
    "Exchange",
    "FedAvg",
    "Fleet",
    "FleetError",
    "Gossip",
    "Layout",
    "Model",
    "ModelFile",
    "ModelStore",
    "PFedLA",
    "QuorumError",
    "ReplyWriter",
    "RoundStrategy",
    "Traffic",
    "Traits",
    "Update",
    "WindowedGrid",
    "clients_of",
    "defect",
    "from_record",
    "sample_size",
    "slot_key",
    "starting_model",
    "strategy_class",
    "to_record",
]
