"""The one loop. It owns a round, and calls a strategy only for what its paper says.

ask (optional) -> select -> send -> train -> receive -> combine -> evaluate -> RoundResult
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedflower.base.errors import RunError

from .aggregators import Aggregator, Mean
from .aggregators.base import Weighted
from .arrays import Layout, Model, defect, from_record, to_record, with_parts
from .codecs.base import Compressor
from .result import Replies, RoundResult, Update
from .server_optimizers import ServerOptimizer
from .snapshots import Snapshots
from .transport.channel import Channel, Payload
from .transport.choco import ChangeRelay
from .transport.exchange import Exchange
from .transport.mailbox import decoded
from .transport.messages import Encoded, pack_own_models, starting_model
from .transport.traffic import TrafficMeter
from .transport.windowed_grid import LazyMessages, WindowedGrid

if TYPE_CHECKING:
    from .base import RoundStrategy


class Residence(Protocol):
    """It takes over a round's messages and its sums, where the models stay in the workers or are hidden."""

    def messages(self, exchange: Exchange, config: ConfigRecord) -> Iterator[Message]: ...

    def combine(self, exchange: Exchange, replies: Iterable[Message]) -> Model | None: ...


class Loop:
    """Its four steps are Flower's four hooks, so Flower's own `start` can drive them too."""

    layout: Layout
    """The arrays of a message to a client: the model, and the strategy's further parts."""
    arrays: ArrayRecord
    """The model that is evaluated."""
    head_start: Callable[[], tuple[Model, Replies]] | None = None
    """Where the app sets it, it opens round 1, and gives a better first model and who helped to make it."""
    residence: Residence | None = None
    channel: Channel
    """For the questions of the present round."""

    def __init__(
        self,
        strategy: "RoundStrategy",
        aggregator: Aggregator | None = None,
        compressor: Compressor | None = None,
        server_optimizer: ServerOptimizer | None = None,
    ) -> None:
        self.strategy, self.fleet, self.store = strategy, strategy.fleet, strategy.fleet.store
        self.compressor = compressor
        self.relay = ChangeRelay(self.store) if compressor and strategy.uses_graph else None
        self._aggregator, self._server_optimizer = aggregator or Mean(), server_optimizer or ServerOptimizer()
        owners = {"strategy": strategy, "aggregator": self._aggregator, "server-optimizer": self._server_optimizer}
        self.snapshots = Snapshots(self.store, owners | ({"relay": self.relay} if self.relay else {}))
        # A gossip client aggregates for itself.
        self._unused_keys = set() if self._aggregator.name == Mean.name or strategy.uses_graph else {"aggregator"}
        self._unused_keys |= set() if self._server_optimizer.is_idle else {"server-optimizer"}
        self._timeout: float | None = 3600
        self._has_begun = False

    def rounds(
        self,
        grid: Grid,
        arrays: ArrayRecord,
        numbers: Iterable[int],
        timeout: float | None,
        train_config: ConfigRecord,
        evaluate_config: ConfigRecord,
    ) -> Iterator[RoundResult]:
        """A round begins when its result is asked for, so the caller can take a snapshot or stop between two."""
        strategy, self._timeout = self.strategy, timeout
        grid = grid if isinstance(grid, WindowedGrid) else WindowedGrid(grid)
        send = partial(grid.send_and_receive, timeout=timeout)
        for number in numbers:
            messages = strategy.configure_train(number, arrays, train_config, grid)
            arrays = strategy.aggregate_train(number, send(messages))[0] or arrays
            messages = strategy.configure_evaluate(number, arrays, evaluate_config, grid)
            strategy.aggregate_evaluate(number, send(messages))
            model, extra = from_record(arrays), {name: float(x) for name, x in strategy.extra_metrics.items()}
            for array in model.values():
                array.flags.writeable = False
            training = self._helpers if strategy.closed_form else self._training.outcome()
            phases = tuple(self.channel.outcomes), training, self._evaluation.outcome()
            yield RoundResult(number, model, *phases, MappingProxyType(extra), self._meter.traffic())

    def send_models(self, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid) -> Iterable[Message]:
        strategy = self.strategy
        self.store.discard_unfinished()
        # Flower's strategies go on from the arrays that they are handed. Clients' own models outlast those.
        if not self._has_begun or (number == 1 if strategy.stores_each_client else arrays is not self.arrays):
            self._begin(arrays)
        self._number, self._grid = number, grid
        self._meter = TrafficMeter(strategy, number, self.layout.nbytes)
        self.channel = Channel(self.fleet, grid, number, config, self._meter, self._timeout)
        self.store.server_round, strategy.extra_metrics = number, {}
        self.fleet.refresh(grid)

        if strategy.closed_form:
            self.fleet.round_begins(number, strategy.select(number))
        if number == 1 and self.head_start:
            model, self._helpers = self.head_start()
            self._begin(to_record(model))
        self._training = self._exchange(() if strategy.closed_form else strategy.select(number))
        self.fleet.round_begins(number, self._training.asked)
        config = ConfigRecord({**config, "chained": True}) if strategy.sequential else config
        if self.residence:
            return LazyMessages(self.residence.messages(self._training, config))
        self._unsent = self._training.messages(MessageType.TRAIN, config, partial(strategy.payload, number))
        # In a chain, each message needs the reply before it, so `receive_models` sends all but the first.
        return list(islice(self._unsent, 1)) if strategy.sequential else LazyMessages(self._unsent)

    def receive_models(self, replies: Iterable[Message]) -> Replies:
        strategy = self.strategy
        if strategy.sequential:
            later = (self._grid.send_and_receive([message], timeout=self._timeout) for message in self._unsent)
            replies = chain(replies, chain.from_iterable(later))
        if self.residence:
            model = self.residence.combine(self._training, replies)
        else:
            model = strategy.combine(self._number, updates := self._updates(replies))
            deque(updates, maxlen=0)  # those that were left unread have answered all the same
        self._training.check_quorum()
        outcome = self._training.outcome()
        self.fleet.round_ended(outcome.failures, outcome.metrics)
        if self._unused_keys and any(metrics.get("num-examples", 1) for metrics in outcome.metrics.values()):
            raise RunError(f"{strategy.label} does not use the run's {min(self._unused_keys)}. Leave that key out.")
        if model is not None:
            self._keep(model)
        return outcome

    def send_evaluation(self, arrays: ArrayRecord, config: ConfigRecord) -> Iterable[Message]:
        strategy, scores = self.strategy, self.fleet.evaluations(self._number)
        self._evaluation = self._exchange(range(self.fleet.num_clients if scores else 0))

        def payload(clients: list[int]) -> RecordDict:
            # A personalised model grows out of what the client would receive next.
            needs_own = "personalised" in scores or strategy.isolated
            content = strategy.payload(self._number + 1, clients) if needs_own else RecordDict()
            if {"global", "validation"} & set(scores) and not strategy.isolated:
                content["global" if needs_own else "arrays"] = arrays
            return content

        config = ConfigRecord({**config, "scores": scores})
        return LazyMessages(self._evaluation.messages(MessageType.EVALUATE, config, payload))

    def receive_evaluation(self, replies: Iterable[Message]) -> Replies:
        return self._evaluation.scores(replies)

    def ask(self, clients: Iterable[int], question: str) -> dict[int, dict[str, Any]]:
        self.fleet.question_begins(question)
        exchange, payload = self._exchange(dict.fromkeys(clients)), partial(self.strategy.payload, self._number)
        return dict(self.channel.ask(exchange, question, payload, is_servers=False))

    def with_first_model(self, records: Mapping[str, ArrayRecord] | None) -> Payload:
        """For the questions of a `head_start`. Without `records`, not even the model goes with them."""

        def payload(batch: list[int]) -> RecordDict:
            if records is None:
                return RecordDict()
            return RecordDict({**pack_own_models(batch, self.store, self.fleet.shares_disk), **records})

        return payload

    def aggregate(self, replies: Iterable[Weighted]) -> Model | None:
        self._unused_keys.discard("aggregator")
        return self._aggregator.of_replies(replies, self.reply_layout, self.store)

    def step_towards(self, aggregate: Model) -> Model:
        self._unused_keys.discard("server-optimizer")
        optimizer = self._server_optimizer
        return aggregate if optimizer.is_idle else optimizer.step(self.store.read(), aggregate)

    def restore(self, snapshot: dict[str, Any], layout: Layout) -> ArrayRecord:
        self.layout, self._has_begun = layout, True
        self.snapshots.restore(snapshot)
        self.arrays = to_record(self.strategy.stored_model())
        return self.arrays

    @property
    def reply_layout(self) -> Layout:
        return self.layout if self.strategy.client_turn.sends_parts else self.layout.without_parts()

    def _begin(self, arrays: ArrayRecord) -> None:
        model = from_record(arrays)
        parts = {} if self._has_begun else self.strategy.further_parts(model)
        model = with_parts(model, parts)
        self.layout, self.arrays, self._has_begun = Layout.of(model), to_record(model) if parts else arrays, True
        self.strategy.begin(model)

    def _exchange(self, clients: Iterable[int]) -> Exchange:
        asked: Sequence[int] = [int(client) for client in clients]
        label, count = self.strategy.label, self.fleet.num_clients
        if not set(asked) <= set(range(count)):
            raise RunError(f"{label} must select clients below {count}, not {asked[:20]}.")
        if self.compressor and len(set(asked)) < len(asked):
            raise RunError(f"{label} selected a client twice in one round, which compression cannot follow.")
        return Exchange(self.fleet, self._number, asked, self._meter)

    def _updates(self, replies: Iterable[Message]) -> Iterator[Update]:
        if self.relay:
            self.relay.round_begins()
        for update, encoded in self._training.updates(replies, self.reply_layout, self._decode):
            if self.relay and encoded:
                self.relay.keep(update.client, encoded.payload)
            yield update
        if self.relay:
            self.relay.round_ended()

    def _decode(self, client: int, encoded: Encoded) -> Model:
        """A compressed reply is a change: of the client's public model under gossip, and else of what it was sent."""
        if self.compressor is None:
            raise ValueError("it is compressed, and this run has no codec")
        if self.relay:
            return decoded(encoded, self.store.read(client), self.compressor)
        sent = starting_model(self.strategy.payload(self._number, [client]))
        return decoded(encoded, {name: sent[name] for name, _, _ in self.reply_layout.entries}, self.compressor)

    def _keep(self, model: Model) -> None:
        try:
            problem = defect(model := self.layout.conform(model), self.layout)
        except ValueError as error:
            problem = f"a model of another form: {error}"
        if problem:
            label = self.strategy.label
            raise RunError(f"Round {self._number}: after {label} has combined the replies, there is {problem}.")
        self.arrays = to_record(model)
        if not self.strategy.stores_each_client:
            self.store.start([model])
