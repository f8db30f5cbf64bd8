"""What all strategies share: Flower's hooks over an Exchange, checkpoints, and a resumable `start`."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from logging import INFO
from typing import Any, ClassVar, Self

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedflower.base.errors import InputError, RunError

from .aggregators import Aggregator, Mean
from .aggregators.base import Weighted
from .arrays import Layout, Model, defect, from_record, to_record, with_part, without_parts
from .codecs import Codec, NoCompression
from .codecs.base import Compressor
from .exchange import EXAMPLES, Exchange, Traffic, Update
from .fleet import Fleet
from .mailbox import decoded
from .memory import Memory
from .messages import SERVER, Encoded, mixture_of, pack_mixtures, record_bytes, slot_key, starting_model
from .part import Part
from .server_optimizers import ServerOptimizer
from .traits import RoundCost, Setup, Traits
from .turn import Turn
from .windowed_grid import LazyMessages, WindowedGrid

_MEMORY = "memory"


class RoundStrategy(Strategy, Part):
    """A subclass says who trains (`select`), from what (`payload`), and what becomes of the models (`combine`).

    Left as they are, the first two ask every client to train from one stored model. `client_turn` is the clients' side.
    Attributes that a subclass changes as it runs are checkpointed, if they hold numbers, text, arrays or containers.
    """

    uses_graph: ClassVar[bool] = False
    """It gets the config's topology, and models pass between neighbours."""
    directed: ClassVar[bool] = False
    """A link may lead one way only. A user's graph is then read as directed, and its weights are not used."""
    samples_clients: ClassVar[bool] = False
    sequential: ClassVar[bool] = False
    """Clients train one after another, under one schedule."""
    personalises: ClassVar[bool] = False
    """Each client has a model of its own, and there is no true global one."""
    isolated: ClassVar[bool] = False
    """No model leaves its client, so each client's is scored by itself."""
    pools_data: ClassVar[bool] = False
    """One client trains on the images of all."""
    config_keys: ClassVar[tuple[str, ...] | None] = ()
    """Which of the keys that strategies own it reads. None is any."""
    client_turn: ClassVar[type[Turn]] = Turn

    # Set up again by the constructor, by `restore` or in each round, so no checkpoint holds them.
    _transient: ClassVar[frozenset[str]] = frozenset({
        "fleet", "store", "layout", "training", "evaluation", "extra_metrics", "bytes_received", "downloads",
        "_aggregator", "_compressor", "_server_optimizer", "_latest", "_memories", "_unused_parts", "_sends_one_model",
    })  # fmt: skip

    layout: Layout
    training: Exchange
    evaluation: Exchange

    def __init__(self, fleet: Fleet | int) -> None:
        self.fleet = Fleet(fleet) if isinstance(fleet, int) else fleet
        self.store = self.fleet.store
        self.extra_metrics: dict[str, float] = {}
        self.bytes_received: dict[int, Counter[int]] = {}
        """The bytes that each client got in the last round, by sender."""
        self.downloads: Counter[int] = Counter()
        """The bytes that the server sent each client in the last round, with the models that it only relays."""
        self._latest: ArrayRecord | None = None
        self._sends_one_model = False
        self.equip()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "from_config" in vars(cls) and "config_keys" not in vars(cls):
            cls.config_keys = None  # it sees the whole config, and has not said what it reads

    @classmethod
    def traits(cls) -> Traits:
        return Traits(
            cls.label,
            cls.uses_graph,
            cls.samples_clients,
            cls.sequential,
            cls.personalises,
            cls.config_keys,
            cls.directed,
            cls.isolated,
            cls.pools_data,
        )

    @classmethod
    def usual_name(cls, settings: Mapping[str, Any]) -> tuple[str, tuple[str, ...]]:
        """What papers call a built-in strategy with these settings, and the keys for which that name stands."""
        return cls.label, ()

    @classmethod
    def from_config(cls, config: Any, setup: Setup) -> Self:
        return cls(setup.fleet)

    def equip(
        self,
        aggregator: Aggregator | None = None,
        codec: Codec | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        """Choose how models meet and travel. Call it before the first round, or before `restore`."""
        self._aggregator, self._server_optimizer = aggregator or Mean(), server_optimizer or ServerOptimizer()
        self._compressor = Compressor(codec) if codec and type(codec) is not NoCompression else None
        self._memories = {name: Memory(part) for name, part in self.stateful_parts().items()}
        self._memories["strategy"] = Memory(self, self._transient)
        # A gossip client aggregates for itself.
        self._unused_parts = set() if type(self._aggregator) is Mean or self.uses_graph else {"aggregator"}
        self._unused_parts |= set() if self._server_optimizer.is_idle else {"server-optimizer"}

    @property
    def is_compressed(self) -> bool:
        return self._compressor is not None

    def stateful_parts(self) -> dict[str, object]:
        """The objects whose attributes are checkpointed with the strategy's own."""
        return {"aggregator": self._aggregator, "server-optimizer": self._server_optimizer}

    def further_parts(self, model: Model) -> dict[str, Model]:
        """What travels beside the first model, by name, such as a control variate of zeros."""
        return {}

    def with_further_parts(self, model: Model) -> Model:
        for name, arrays in self.further_parts(without_parts(model)).items():
            model = with_part(model, name, arrays)
        return model

    def round_cost(self, model_bytes: int) -> RoundCost:
        """What a round will need, for planning."""
        clients = self._clients_in_a_round()
        return RoundCost(clients, clients, 1.0, 2 * clients * model_bytes, model_bytes)

    def _clients_in_a_round(self) -> int:
        try:
            return len(self.select(1))
        except Exception:  # a subclass may be able to select only once it has begun
            return self.fleet.num_clients

    def select(self, server_round: int) -> list[int]:
        return list(range(self.fleet.num_clients))

    def payload(self, server_round: int, clients: list[int]) -> RecordDict:
        self._sends_one_model = True
        if self.fleet.shares_disk:
            only_row = np.zeros(1, dtype=int), np.ones(1)
            return pack_mixtures([only_row] * len(clients), self.store.current, by_reference=True, shared=True)
        assert self._latest is not None
        return RecordDict({"arrays": self._latest})

    @abstractmethod
    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        """Use all updates, call `training.check_quorum()`, store the outcome, and return the model to evaluate.

        Unless a subclass also has a `payload` of its own, the next round trains from that model.
        """

    def aggregate_models(self, replies: Iterable[Weighted]) -> Model | None:
        """Pass (client, model, weight) triples through the run's aggregator. None where no weight is above 0."""
        self._unused_parts.discard("aggregator")
        return self._aggregator.of_replies(replies, self.layout, self.store)

    def next_model(self, aggregate: Model) -> Model:
        """The aggregate, after the run's server optimizer has had its say."""
        self._unused_parts.discard("server-optimizer")
        if self._server_optimizer.is_idle:
            return aggregate
        return self._server_optimizer.step(self.store.current.read(0), aggregate)

    def compression_reference(self, client: int) -> Model:
        """The model from which a client's compressed reply is a change: by default, the one that it was sent."""
        return starting_model(self.payload(self.training.server_round, [client]))

    def payload_bytes(self, content: RecordDict, slot: int, client: int) -> Counter[int]:
        """The bytes of a payload that one client gets, by sender. A model counts even if a shared disk carries it."""
        return Counter(
            {SERVER: record_bytes(content, slot) + self.layout.nbytes * (slot_key("mixture", slot) in content)}
        )

    def download_bytes(self, content: RecordDict, slot: int, client: int) -> int:
        """What a device in this slot would fetch from the server."""
        if self.uses_graph and self.is_compressed:
            return self.payload_bytes(content, slot, client).total()
        mixture = mixture_of(content, slot)
        return record_bytes(content, slot) + (len(set(mixture[0].tolist())) * self.layout.nbytes if mixture else 0)

    def traffic(self) -> Traffic:
        """Of the last round, as measured on the messages of the clients that answered."""
        uploads = self.training.uploads
        moved = [self.bytes_received.get(client, Counter()).total() + size for client, size in uploads.items()]
        return Traffic(
            sum(moved) // max(1, len(moved)), max(moved, default=0), sum(moved), sum(moved), sum(uploads.values())
        )

    def begin(self, model: Model) -> None:
        """Start every client from `model`."""
        self.layout = Layout.of(model)
        self.store_single(0, model)

    def store_single(self, server_round: int, model: Model) -> None:
        generation = self.store.open_generation(server_round, self.layout)
        generation.write(0, model)
        self.store.advance(generation)

    def snapshot(self) -> dict[str, Any]:
        """Flush the models to disk, and return the JSON that `restore` needs."""
        arrays: Model = {}
        saved = {name: memory.save(name, arrays) for name, memory in self._memories.items()}
        self.store.files.pop(_MEMORY, None)
        if arrays:
            self.store.files[_MEMORY] = self.store.open_file()
            self.store.files[_MEMORY].put(_MEMORY, arrays)
        # A subclass with a snapshot of its own has taken charge of its attributes.
        in_charge = {"strategy"} if not type(self).snapshot.__module__.startswith(f"{__package__}.") else set()
        return {
            "store": self.store.flush(),
            "attributes": {name: stored for name, (stored, _) in saved.items()},
            "last_round": None if type(self).name or not hasattr(self, "training") else self.training.to_json(),
            "unstored": [f"The {name} keeps {item}" for name in saved.keys() - in_charge for item in saved[name][1]],
        }

    def restore(self, snapshot: dict[str, Any], layout: Layout) -> ArrayRecord:
        """Return to a snapshot. Pass the result to `start`, with the next round as `first_round`."""
        if snapshot.get("unstored"):
            raise InputError(f"The run cannot be resumed. {unstored_warning(snapshot)}")
        self.layout = layout
        self.store.restore(snapshot["store"])
        arrays = self.store.files[_MEMORY].get(_MEMORY) if _MEMORY in self.store.files else {}
        for name, stored in snapshot.get("attributes", {}).items():
            self._memories[name].load(stored, arrays)
        if snapshot.get("last_round"):  # a subclass may choose its clients by how they did
            self.training = Exchange.from_json(self.fleet, snapshot["last_round"])
        self._latest = to_record(self.restored_model(snapshot))
        return self._latest

    def restored_model(self, snapshot: dict[str, Any]) -> Model:
        return self.store.current.read(0)

    def adopts(self, server_round: int, arrays: ArrayRecord) -> bool:
        """Whether training starts over from the arrays that the caller passed."""
        return arrays is not self._latest

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.adopts(server_round, arrays):
            model = from_record(arrays)
            self.begin(whole := self.with_further_parts(model) if self._latest is None else model)
            self._latest = arrays if whole is model else to_record(whole)
        self.fleet.refresh(grid)
        self.training = Exchange(self.fleet, server_round, MessageType.TRAIN, self._selection(server_round))
        self.training.decode, self.bytes_received = self._decode_reply, {}
        self.downloads = Counter()
        self.fleet.round_begins(server_round, self.training.asked)

        def measured_payload(clients: list[int]) -> RecordDict:
            content = self.payload(server_round, clients)
            for slot, client in enumerate(clients):
                self.bytes_received.setdefault(client, Counter()).update(self.payload_bytes(content, slot, client))
                self.downloads[client] += self.download_bytes(content, slot, client)
            return content

        return LazyMessages(self.training.messages(config, measured_payload))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        updates = self.training.updates(replies, self.layout)
        model = self.combine(server_round, updates)
        for _ in updates:  # those that a subclass left unread have answered all the same
            pass
        self.training.check_quorum()
        self.fleet.round_ended(self.training.failures, self.training.metrics)
        if model is not None:
            self._latest = to_record(self.layout.conform(model))
        extra = {name: float(value) for name, value in self.extra_metrics.items()}
        return self._latest, MetricRecord({**self.training.mean_metrics(), **extra})

    def _decode_reply(self, client: int, encoded: Encoded) -> Model:
        return decoded(encoded, self.compression_reference(client), self._compressor)

    def _settle_round(self, server_round: int, arrays: ArrayRecord, has_stored: bool) -> ArrayRecord:
        """Make a round's result the stored model, whichever hook of a subclass had the last word on it."""
        if self._unused_parts and any(metrics.get(EXAMPLES, 1) for metrics in self.training.metrics.values()):
            raise RunError(f"{self.label} does not use the run's {min(self._unused_parts)}. Leave that key out.")
        model = self.layout.conform(from_record(arrays))
        if problem := defect(model, self.layout):
            raise RunError(f"Round {server_round}: after {self.label} has combined the replies, there is {problem}.")
        is_single = not (self.uses_graph or self.personalises) and len(self.store.current.checksums) == 1
        # With a payload and a stored model of its own, a subclass returns a model only to have it evaluated.
        if not is_single or (has_stored and not self._sends_one_model) or self.store.current.layout != self.layout:
            return arrays
        if self.store.current.checksum(model) != self.store.current.checksums[0]:
            self.store_single(server_round, model)
        self._latest = to_record(model)
        return self._latest

    def _selection(self, server_round: int) -> list[int]:
        chosen = [int(client) for client in self.select(server_round)]
        if not set(chosen) <= set(range(self.fleet.num_clients)):
            raise RunError(f"{self.label} must select clients below {self.fleet.num_clients}, not {chosen[:20]}.")
        if self.is_compressed and len(set(chosen)) < len(chosen):
            raise RunError(f"{self.label} selected a client twice in one round, which compression cannot follow.")
        return chosen

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        scores = self.fleet.evaluations(server_round)
        asked = range(self.fleet.num_clients if scores else 0)
        self.evaluation = Exchange(self.fleet, server_round, MessageType.EVALUATE, asked)

        def payload(clients: list[int]) -> RecordDict:
            # A personalised model grows out of what the client would receive next.
            needs_own = "personalised" in scores or self.isolated
            content = self.payload(server_round + 1, clients) if needs_own else RecordDict()
            if {"global", "validation"} & set(scores) and not self.isolated:
                content["global" if needs_own else "arrays"] = arrays
            return content

        return LazyMessages(self.evaluation.messages(ConfigRecord({**config, "scores": scores}), payload))

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        self.evaluation.collect_metrics(replies)
        return self.evaluation.mean_metrics() or None

    def summary(self) -> None:
        log(INFO, "\t└──> %s over %d clients", type(self).__name__, self.fleet.num_clients)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float | None = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        *,
        first_round: int = 1,
        on_round: Callable[[int, Result], None] | None = None,
    ) -> Result:
        """Flower's loop, with bounded memory, a first round to resume from, and a call after each round."""
        grid = grid if isinstance(grid, WindowedGrid) else WindowedGrid(grid)
        train_config, evaluate_config = train_config or ConfigRecord(), evaluate_config or ConfigRecord()
        result = Result(arrays=initial_arrays)

        def evaluate_centrally(server_round: int) -> None:
            if evaluate_fn and (scores := evaluate_fn(server_round, result.arrays)) is not None:
                result.evaluate_metrics_serverapp[server_round] = scores

        if first_round == 1:
            evaluate_centrally(0)
        for server_round in range(first_round, num_rounds + 1):
            self.extra_metrics = {}
            messages = self.configure_train(server_round, result.arrays, train_config, grid)
            stored = self.store.current
            arrays, metrics = self.aggregate_train(server_round, grid.send_and_receive(messages, timeout=timeout))
            result.arrays = self._settle_round(server_round, arrays or result.arrays, self.store.current is not stored)
            result.train_metrics_clientapp[server_round] = metrics or MetricRecord()
            messages = self.configure_evaluate(server_round, result.arrays, evaluate_config, grid)
            if metrics := self.aggregate_evaluate(server_round, grid.send_and_receive(messages, timeout=timeout)):
                result.evaluate_metrics_clientapp[server_round] = metrics
            evaluate_centrally(server_round)
            if on_round:
                on_round(server_round, result)
        return result


def unstored_warning(snapshot: dict[str, Any]) -> str:
    return (
        f"{snapshot['unstored'][0]}, which no checkpoint can hold. Keep such state as numpy arrays, numbers and "
        "containers of them, or override `snapshot` and `restore`."
    )
