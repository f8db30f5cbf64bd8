"""The parts that a config names: built in, or the user's own as `module:Class`."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from flwr.app import RecordDict

from fedflower.base.errors import InputError
from fedflower.base.plugins import load_object

from .aggregators import AGGREGATORS, Aggregator, Mean
from .arrays import Model
from .base import RoundStrategy
from .baselines import Alone, Pooled
from .choco import RELAY, ChocoMailbox
from .codecs import CODECS, Codec, NoCompression
from .codecs.base import Compressor
from .cyclic import CyclicTransfer
from .fedavg import FedAvg
from .gossip import Gossip
from .gradient_tracking import GradientTracking
from .mailbox import Mailbox
from .messages import has_neighbours, slot_key
from .part import Configurable, Part, Structure, building
from .pfedla import PFedLA
from .private_fedavg import PrivateFedAvg
from .push_sum import PushSum
from .scaffold import Scaffold
from .server_optimizers import SERVER_OPTIMIZERS, ServerOptimizer
from .traits import Setup

STRATEGIES: dict[str, type[RoundStrategy]] = {
    kind.name: kind
    for kind in (FedAvg, Gossip, CyclicTransfer, PFedLA, Scaffold, GradientTracking, PushSum, Alone, Pooled)
}

AnyPart = TypeVar("AnyPart", bound=Part)
Built = TypeVar("Built", bound=Configurable)


def strategy_class(name: str) -> type[RoundStrategy]:
    return _class_of("strategy", name, STRATEGIES, RoundStrategy)


def aggregator_class(name: str) -> type[Aggregator]:
    return _class_of("aggregator", name, AGGREGATORS, Aggregator)


def codec_class(name: str) -> type[Codec]:
    return _class_of("compression", name, CODECS, Codec)


def server_optimizer_class(name: str) -> type[ServerOptimizer]:
    return _class_of("server-optimizer", name, SERVER_OPTIMIZERS, ServerOptimizer)


def part_classes(config: Any) -> list[type[Part]]:
    return [
        _strategy_class_for(config),
        aggregator_class(config.aggregator),
        codec_class(config.compression),
        server_optimizer_class(config.server_optimizer),
    ]


def build_aggregator(config: Any, structure: Structure) -> Aggregator:
    return _built(aggregator_class(config.aggregator), config, config.aggregator_options, structure)


def build_codec(config: Any, structure: Structure) -> Codec:
    codec = _built(codec_class(config.compression), config, config.compression_options, structure)
    codec.consensus_step = config.consensus_step or codec.consensus_step
    return codec


def open_mailbox(config: Any, structure: Structure, content: RecordDict, slot: int, state: Model) -> Mailbox:
    """With parts that are new for each client, so that nothing depends on which worker serves it."""
    codec = build_codec(config, structure)
    aggregator = build_aggregator(config, structure) if has_neighbours(content, slot) else Mean()
    kind = ChocoMailbox if slot_key(RELAY, slot) in content else Mailbox
    return kind(content, slot, state, aggregator, None if type(codec) is NoCompression else Compressor(codec))


def build_strategy(config: Any, setup: Setup) -> RoundStrategy:
    with building(config.strategy_options, setup.structure):
        strategy = _strategy_class_for(config).from_config(config, setup)
    if strategy.fleet is not setup.fleet:
        raise InputError(f"The constructor of {strategy.label} must take a `fleet`, and pass it on to its parent's.")
    optimizer = _built(
        server_optimizer_class(config.server_optimizer), config, config.strategy_options, setup.structure
    )
    if not optimizer.is_idle and "server-optimizer" in config.unread_keys():
        raise InputError(
            f"Under strategy = {config.strategy} no server takes a step, so server-optimizer and server-learning-rate "
            "have no meaning. Leave them out."
        )
    strategy.equip(build_aggregator(config, setup.structure), build_codec(config, setup.structure), optimizer)
    return strategy


def _strategy_class_for(config: Any) -> type[RoundStrategy]:
    return PrivateFedAvg if config.dp_level == "client" else strategy_class(config.strategy)


def _built(kind: type[Built], config: Any, options: str, structure: Structure) -> Built:
    with building(options, structure):
        return kind.from_config(config)


def _class_of(key: str, name: str, built_in: Mapping[str, type[AnyPart]], base: Any) -> type[AnyPart]:
    if name in built_in:
        return built_in[name]
    kind = load_object(name, key)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"{key} = {name!r} must be a subclass of fedflower.strategies.{base.__name__}.")
    if missing := [n for n, member in inspect.getmembers(kind) if getattr(member, "__isabstractmethod__", False)]:
        raise InputError(f"{key} = {name!r} must define {' and '.join(missing)}.")
    return kind
