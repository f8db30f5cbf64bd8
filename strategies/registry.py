"""The parts that a config names: built in, or the user's own as `module:Class`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from flwr.app import RecordDict

from fedflower.base.errors import InputError
from fedflower.base.plugins import is_plugin, load_object

from .aggregators import AGGREGATORS, Aggregator, Mean
from .arrays import Model
from .base import RoundStrategy
from .baselines import Alone, Pooled
from .codecs import CODECS, Codec, NoCompression
from .codecs.base import Compressor
from .cyclic import CyclicTransfer
from .fedavg import FedAvg
from .gossip import Gossip
from .gradient_tracking import GradientTracking
from .hooks import check_hooks
from .loop import Loop
from .options import options_of
from .part import Part, Structure, for_run
from .pfedla import PFedLA
from .private_fedavg import PrivateFedAvg
from .push_sum import PushSum
from .ridge import Ridge
from .scaffold import Scaffold
from .server_optimizers import SERVER_OPTIMIZERS, ServerOptimizer
from .traits import Setup
from .transport.choco import RELAY, ChocoMailbox
from .transport.mailbox import Mailbox
from .transport.messages import has_neighbours, slot_key
from .turn import Turn

STRATEGIES: dict[str, type[RoundStrategy]] = {
    kind.name: kind
    for kind in (FedAvg, Gossip, CyclicTransfer, PFedLA, Scaffold, GradientTracking, PushSum, Ridge, Alone, Pooled)
}

AnyPart = TypeVar("AnyPart", bound=Part)


def strategy_class(name: str) -> type[RoundStrategy]:
    return _class_of("strategy", name, STRATEGIES, RoundStrategy)


@dataclass(frozen=True)
class Parts:
    """One run's classes, with its settings. Each is loaded on first use, since a node needs only some of them."""

    config: Any
    structure: Structure = field(default_factory=Structure)

    @cached_property
    def strategy(self) -> type[RoundStrategy]:
        kind = PrivateFedAvg if self.config.dp_level == "client" else strategy_class(self.config.strategy)
        return self._for_run(kind, "strategy-options", self.config.server_optimizer)

    @cached_property
    def turn(self) -> type[Turn]:
        kind = self.strategy.client_turn
        if not (isinstance(kind, type) and issubclass(kind, Turn)):
            raise InputError(f"{self.strategy.label}.client_turn must be a subclass of fedflower.strategies.Turn.")
        check_hooks(kind)
        return for_run(kind, options=self.strategy.options)

    @cached_property
    def aggregator(self) -> type[Aggregator]:
        kind = _class_of("aggregator", self.config.aggregator, AGGREGATORS, Aggregator)
        return self._for_run(kind, "aggregator-options")

    @cached_property
    def codec(self) -> type[Codec]:
        return self._for_run(_class_of("compression", self.config.compression, CODECS, Codec), "compression-options")

    @cached_property
    def server_optimizer(self) -> type[ServerOptimizer]:
        kind = _class_of("server-optimizer", self.config.server_optimizer, SERVER_OPTIMIZERS, ServerOptimizer)
        return self._for_run(kind, "strategy-options", self.config.strategy)

    @property
    def classes(self) -> list[type[Part]]:
        return [self.strategy, self.aggregator, self.codec, self.server_optimizer]

    def check(self) -> None:
        self.turn  # noqa: B018 (a turn with a misplaced hook is refused now)
        for kind in self.classes:
            kind.check(self.config)

    def compressor(self) -> Compressor | None:
        if self.config.compression == NoCompression.name:
            return None
        codec = _built(self.codec)
        codec.consensus_step = self.config.consensus_step or codec.consensus_step
        return Compressor(codec)

    def mailbox(self, content: RecordDict, slot: int, state: Model) -> Mailbox:
        """It has parts that are new for each client, so that nothing depends on which worker serves it."""
        aggregator = _built(self.aggregator) if has_neighbours(content, slot) else Mean()
        kind = ChocoMailbox if slot_key(RELAY, slot) in content else Mailbox
        return kind(content, slot, state, aggregator, self.compressor())

    def _for_run(self, kind: type[AnyPart], key: str, sharer: str = "") -> type[AnyPart]:
        """`sharer` names another part that reads the same options."""
        sharers = [load_object(sharer, key)] if is_plugin(sharer) and hasattr(kind, "Options") else []
        options = options_of(kind, key, getattr(self.config, key.replace("-", "_")), sharers)
        return for_run(kind, config=self.config, options=options, structure=self.structure)


def build_strategy(config: Any, setup: Setup) -> RoundStrategy:
    parts = Parts(config, setup.structure)
    strategy = _built(parts.strategy, setup)
    if strategy.fleet is not setup.fleet:
        raise InputError(f"The constructor of {strategy.label} must take a `fleet`, and pass it on to its parent's.")
    optimizer = _built(parts.server_optimizer)
    if not optimizer.is_idle and "server-optimizer" in config.unread_keys():
        raise InputError(
            f"Under strategy = {config.strategy} no server takes a step, so server-optimizer and server-learning-rate "
            "have no meaning. Leave them out."
        )
    strategy.loop = Loop(strategy, _built(parts.aggregator), parts.compressor(), optimizer)
    return strategy


def _built(kind: type[AnyPart], *setup: Setup) -> AnyPart:
    part = kind.from_config(kind.config, *setup)  # type: ignore[attr-defined]
    if not isinstance(part, kind):
        if kind.options:
            raise InputError(f"{kind.label}.from_config must return `cls(...)`, since only that class has the options.")
        part.config, part.structure = kind.config, kind.structure
    return part


def _class_of(key: str, name: str, built_in: Mapping[str, type[AnyPart]], base: Any) -> type[AnyPart]:
    if name in built_in:
        return built_in[name]
    kind: Any = load_object(name, key)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"{key} = {name!r} must be a subclass of fedflower.strategies.{base.__name__}.")
    check_hooks(kind)
    if missing := sorted(getattr(kind, "__abstractmethods__", ())):
        raise InputError(f"{key} = {name!r} must define {' and '.join(missing)}.")
    return kind
