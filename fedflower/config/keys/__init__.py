"""Every config key, declared once beside the others of its owner."""

from fedflower.config.keys.clock import ClockKeys
from fedflower.config.keys.data import DataKeys, SplitKeys
from fedflower.config.keys.execution import ExecutionKeys
from fedflower.config.keys.faults import FaultKeys
from fedflower.config.keys.federation import ExchangeKeys, FederationKeys, StrategyKeys
from fedflower.config.keys.graph import GraphKeys
from fedflower.config.keys.model import ModelKeys
from fedflower.config.keys.privacy import PrivacyKeys
from fedflower.config.keys.running import EvaluationKeys, OutputKeys
from fedflower.config.keys.selection import SelectionKeys
from fedflower.config.keys.training import OptimizerKeys, RuleKeys, TrainingKeys


# pydantic lists the fields of the last base first.
class AllKeys(
    OutputKeys,
    ExecutionKeys,
    FaultKeys,
    PrivacyKeys,
    ClockKeys,
    SelectionKeys,
    EvaluationKeys,
    RuleKeys,
    OptimizerKeys,
    TrainingKeys,
    ModelKeys,
    SplitKeys,
    DataKeys,
    ExchangeKeys,
    GraphKeys,
    StrategyKeys,
    FederationKeys,
):
    pass
