"""Flower strategies that stream: memory does not grow with the number of clients.

They need no torch, and can be used in other Flower apps. Import them as `fedflower.strategies`.
"""

from .aggregators import AGGREGATORS, Aggregator
from .arrays import Average, Layout, Model, defect, from_record, part_of, to_record, with_part, without_parts
from .base import RoundStrategy
from .baselines import Alone, Pooled
from .codecs import CODECS, Codec, Payload
from .cost import RoundCost
from .cyclic import CyclicTransfer
from .fedavg import FedAvg
from .fleet import Fleet, FleetError
from .gossip import Gossip
from .gradient_tracking import GradientTracking
from .model_stack import Models
from .part import Structure
from .pfedla import PFedLA
from .push_sum import PushSum
from .registry import STRATEGIES, Parts, build_strategy, strategy_class
from .result import RoundResult, Traffic, Update
from .sampling import sample_size
from .scaffold import Scaffold
from .server_optimizers import SERVER_OPTIMIZERS, ServerOptimizer
from .store import DamagedStoreError, FileStore, ModelFile, Store
from .traits import Setup, Traits
from .transport.exchange import DROPPED_OUT, QuorumError
from .transport.messages import ReplyWriter, clients_of, slot_key, starting_model
from .transport.windowed_grid import WindowedGrid
from .turn import Turn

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
    "FedAvg",
    "FileStore",
    "Fleet",
    "FleetError",
    "Gossip",
    "GradientTracking",
    "Layout",
    "Model",
    "ModelFile",
    "Models",
    "PFedLA",
    "Parts",
    "Payload",
    "Pooled",
    "PushSum",
    "QuorumError",
    "ReplyWriter",
    "RoundCost",
    "RoundResult",
    "RoundStrategy",
    "Scaffold",
    "ServerOptimizer",
    "Setup",
    "Store",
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
    "without_parts",
]
