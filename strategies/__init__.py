"""Flower strategies that stream: memory does not grow with the number of clients.

They need no torch, and can be used in other Flower apps. Import them as `fedflower.strategies`.
"""

from .aggregators import AGGREGATORS, Aggregator
from .arrays import Average, Layout, Model, defect, from_record, part_of, to_record, with_part
from .base import RoundStrategy
from .baselines import Alone, Pooled
from .codecs import CODECS, Codec, Payload
from .cyclic import CyclicTransfer
from .exchange import DROPPED_OUT, Exchange, QuorumError, Traffic, Update
from .fedavg import FedAvg, sample_size
from .fleet import Fleet, FleetError
from .gossip import Gossip
from .gradient_tracking import GradientTracking
from .messages import ReplyWriter, clients_of, slot_key, starting_model
from .model_stack import Models
from .part import Structure
from .pfedla import PFedLA
from .push_sum import PushSum
from .registry import STRATEGIES, build_strategy, strategy_class
from .scaffold import Scaffold
from .server_optimizers import SERVER_OPTIMIZERS, ServerOptimizer
from .store import DamagedStoreError, ModelFile, ModelStore
from .traits import RoundCost, Setup, Traits
from .turn import Turn
from .windowed_grid import WindowedGrid

__all__ = [
    "AGGREGATORS",
    "CODECS",
    "DROPPED_OUT",
    "SERVER_OPTIMIZERS",
    "STRATEGIES",
    "Aggregator",
    "Alone",
    "Average",
    "Codec",
    "CyclicTransfer",
    "DamagedStoreError",
    "Exchange",
    "FedAvg",
    "Fleet",
    "FleetError",
    "Gossip",
    "GradientTracking",
    "Layout",
    "Model",
    "ModelFile",
    "ModelStore",
    "Models",
    "PFedLA",
    "Payload",
    "Pooled",
    "PushSum",
    "QuorumError",
    "ReplyWriter",
    "RoundCost",
    "RoundStrategy",
    "Scaffold",
    "ServerOptimizer",
    "Setup",
    "Structure",
    "Traffic",
    "Traits",
    "Turn",
    "Update",
    "WindowedGrid",
    "build_strategy",
    "clients_of",
    "defect",
    "from_record",
    "part_of",
    "sample_size",
    "slot_key",
    "starting_model",
    "strategy_class",
    "to_record",
    "with_part",
]
