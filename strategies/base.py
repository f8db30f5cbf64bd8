"""What all strategies share: Flower's hooks over an Exchange, checkpoints, and a resumable `start`."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from logging import INFO
from typing import Any, ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from .arrays import Layout, Model, from_record, to_record
from .exchange import Exchange, Traffic, Update
from .fleet import Fleet
from .messages import pack_mixtures
from .traits import Traits
from .windowed_grid import LazyMessages, WindowedGrid


class RoundStrategy(Strategy):
    """A subclass says who trains (`select`), from what (`payload`), and what becomes of the models (`combine`).

    Left as they are, the first two ask every client to train from one stored model.
    """

    name: ClassVar[str] = ""
    label: ClassVar[str] = ""
    uses_graph: ClassVar[bool] = False
    samples_clients: ClassVar[bool] = False
    sequential: ClassVar[bool] = False
    personalises: ClassVar[bool] = False
    config_keys: ClassVar[tuple[str, ...] | None] = ()

    layout: Layout
    training: Exchange
    evaluation: Exchange

    def __init__(self, fleet: Fleet | int) -> None:
        self.fleet = Fleet(fleet) if isinstance(fleet, int) else fleet
        self.store = self.fleet.store
        self.extra_metrics: dict[str, float] = {}
        self._latest: ArrayRecord | None = None

    @classmethod
    def traits(cls) -> Traits:
        return Traits(cls.label, cls.uses_graph, cls.samples_clients, cls.sequential, cls.personalises, cls.config_keys)

    def select(self, server_round: int) -> list[int]:
        return list(range(self.fleet.num_clients))

    def payload(self, server_round: int, clients: list[int]) -> RecordDict:
        if self.fleet.shares_disk:
            only_row = np.zeros(1, dtype=int), np.ones(1)
            return pack_mixtures([only_row] * len(clients), self.store.current, by_reference=True)
        assert self._latest is not None
        return RecordDict({"arrays": self._latest})

    @abstractmethod
    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        """Use all updates, call `training.check_quorum()`, store the outcome, and return the model to evaluate."""

    def traffic(self) -> Traffic:
        """Of the last round. By default each client gets one model from the server and returns one."""
        both_ways = 2 * self.layout.nbytes
        total = both_ways * len(self.training.answered)
        return Traffic(both_ways, both_ways, total, total)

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
        return {"store": self.store.flush()}

    def restore(self, snapshot: dict[str, Any], layout: Layout) -> ArrayRecord:
        """Return to a snapshot. Pass the result to `start`, with the next round as `first_round`."""
        self.layout = layout
        self.store.restore(snapshot["store"])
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
            self.begin(from_record(arrays))
            self._latest = arrays
        self.fleet.refresh(grid)
        self.training = Exchange(self.fleet, server_round, MessageType.TRAIN, self.select(server_round))
        return LazyMessages(self.training.messages(config, lambda clients: self.payload(server_round, clients)))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        self.extra_metrics = {}
        model = self.combine(server_round, self.training.updates(replies, self.layout))
        if model is not None:
            self._latest = to_record(model)
        return self._latest, MetricRecord({**self.training.mean_metrics(), **self.extra_metrics})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        scores = self.fleet.evaluations(server_round)
        asked = range(self.fleet.num_clients if scores else 0)
        self.evaluation = Exchange(self.fleet, server_round, MessageType.EVALUATE, asked)

        def payload(clients: list[int]) -> RecordDict:
            # A personalised model grows out of what the client would receive next.
            content = self.payload(server_round + 1, clients) if "personalised" in scores else RecordDict()
            if "global" in scores:
                content["global" if "arrays" in content else "arrays"] = arrays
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
            messages = self.configure_train(server_round, result.arrays, train_config, grid)
            arrays, metrics = self.aggregate_train(server_round, grid.send_and_receive(messages, timeout=timeout))
            result.arrays = arrays or result.arrays
            result.train_metrics_clientapp[server_round] = metrics or MetricRecord()
            messages = self.configure_evaluate(server_round, result.arrays, evaluate_config, grid)
            if metrics := self.aggregate_evaluate(server_round, grid.send_and_receive(messages, timeout=timeout)):
                result.evaluate_metrics_clientapp[server_round] = metrics
            evaluate_centrally(server_round)
            if on_round:
                on_round(server_round, result)
        return result
