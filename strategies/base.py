"""What a strategy says: who trains, from what, and what becomes of the models. The loop does the rest."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from fedflower.base.seeds import generator

from .arrays import Layout, Model
from .fleet import Fleet
from .flower_strategy import FlowerStrategy
from .loop import Loop
from .part import Part
from .result import Update
from .traits import Setup, Traits
from .transport.messages import pack_own_models
from .turn import Turn


class RoundStrategy(FlowerStrategy, Part):
    """Attributes that a subclass changes as it runs are checkpointed, if they hold numbers, text, arrays or containers.

    `client_turn` and `local_rule` are the clients' side.
    """

    client_turn: ClassVar[type[Turn]] = Turn
    local_rule: ClassVar[type | None] = None
    """A LocalRule that belongs to the method, and reads the strategy's options."""
    config_keys: ClassVar[tuple[str, ...] | None] = ()
    """Which of the keys that strategies own it reads. None is any."""

    uses_graph: ClassVar[bool] = False
    """It gets the config's topology, and models pass between neighbours."""
    directed: ClassVar[bool] = False
    """A link may lead one way only. A user's graph is then read as directed, and its weights are not used."""
    samples_clients: ClassVar[bool] = False
    sequential: ClassVar[bool] = False
    """Clients train one after another, under one schedule."""
    personalises: ClassVar[bool] = False
    """Clients end with different models, and there is no true global one."""
    isolated: ClassVar[bool] = False
    """No model leaves its client, so each client's is scored by itself."""
    pools_data: ClassVar[bool] = False
    """One client trains on the images of all."""
    closed_form: ClassVar[bool] = False
    """No client takes a step. The loop's `head_start` gives the model."""
    stores_each_client: ClassVar[bool] = False
    """`combine` writes the clients' models to the store. Otherwise the loop stores the model that it returns."""
    stores_itself: ClassVar[bool] = False
    """It has a `snapshot` of its own, for attributes that no checkpoint could hold."""

    _transient: ClassVar[frozenset[str]] = frozenset({"fleet", "store", "loop", "extra_metrics"})

    def __init__(self, fleet: Fleet | int) -> None:
        self.fleet = Fleet(fleet) if isinstance(fleet, int) else fleet
        self.store = self.fleet.store
        self.extra_metrics = {}

    def __init_subclass__(cls, is_for_run: bool = False) -> None:
        super().__init_subclass__(is_for_run=is_for_run)
        cls.stores_itself |= "snapshot" in vars(cls)
        if "from_config" in vars(cls) and "config_keys" not in vars(cls):
            cls.config_keys = None  # it sees the whole config, and has not said what it reads

    @classmethod
    def from_config(cls, config: Any, setup: Setup) -> Self:
        return cls(setup.fleet)

    @classmethod
    def traits(cls) -> Traits:
        flags = ("uses_graph", "samples_clients", "sequential", "personalises", "directed", "isolated", "pools_data")
        declared = {name: getattr(cls, name) for name in flags}
        return Traits(cls.label, config_keys=cls.config_keys, has_own_rule=cls.local_rule is not None, **declared)

    @classmethod
    def usual_name(cls, settings: Mapping[str, Any]) -> tuple[str, tuple[str, ...]]:
        """What papers call a built-in strategy with these settings, and the keys for which that name stands."""
        return cls.label, ()

    # What a method overrides

    def further_parts(self, model: Model) -> dict[str, Model]:
        """What travels beside the first model, by name, such as a control variate of zeros."""
        return {}

    def begin(self, model: Model) -> None:
        """Start every client from `model`."""
        self.store.start([model])

    def select(self, server_round: int) -> list[int]:
        return list(range(self.fleet.num_clients))

    def payload(self, server_round: int, clients: list[int]) -> RecordDict:
        """The content of one message, which serves these clients. By default each gets its model from the store."""
        if self.store.is_shared and not self.fleet.shares_disk:
            return RecordDict({"arrays": self.loop.arrays})
        return pack_own_models(clients, self.store, self.fleet.shares_disk)

    @abstractmethod
    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        """The round's model, from the updates in client order. None leaves all as it was."""

    def stored_model(self) -> Model:
        """The model that `combine` last returned, as the store gives it."""
        return self.store.read()

    def snapshot(self) -> dict[str, Any]:
        """Flush the models to disk, and return the JSON that `restore` needs."""
        return self.loop.snapshots.take(self.stores_itself)

    def restore(self, snapshot: dict[str, Any], layout: Layout) -> ArrayRecord:
        """Return to a snapshot. Pass the result to `start`, with the next round as `first_round`."""
        return self.loop.restore(snapshot, layout)

    # What a method calls

    def ask(self, clients: Iterable[int], question: str = "loss") -> dict[int, dict[str, Any]]:
        """Send these clients what they would train from, and return each one's `Turn.answer`. Some may be missing."""
        return self.loop.ask(clients, question)

    def global_model(self) -> Model:
        """The model from before this round's `combine`. Its arrays are read-only."""
        return self.stored_model()

    def generator(self, purpose: str, *keys: int) -> np.random.Generator:
        """Randomness that follows from the run's seed. `keys` are usually the round, or the round and a client."""
        return generator(self.fleet.seed, purpose, *keys)

    # What the app reads

    @cached_property
    def loop(self) -> Loop:  # type: ignore[override]
        return Loop(self)

    @property
    def clients_in_a_round(self) -> int:
        return self.fleet.num_clients

    def stored_bytes(self, model_bytes: int) -> int:
        return model_bytes * (self.fleet.num_clients if self.stores_each_client else 1)
