"""Flower's side of a strategy: its hooks and `start`, which all lead to the loop."""

from collections.abc import Callable, Iterable
from logging import INFO

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from .arrays import to_record
from .loop import Loop
from .result import RoundResult


class FlowerStrategy(Strategy):
    loop: Loop
    extra_metrics: dict[str, float]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.loop.send_models(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        means = self.loop.receive_models(replies).mean_metrics()
        return self.loop.arrays, MetricRecord({**means, **{name: float(x) for name, x in self.extra_metrics.items()}})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.loop.send_evaluation(arrays, config)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return MetricRecord({**self.loop.receive_evaluation(replies).mean_metrics()}) or None

    def summary(self) -> None:
        log(INFO, "\t└──> %s over %d clients", type(self).__name__, self.loop.fleet.num_clients)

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
        on_round: Callable[[RoundResult], None] | None = None,
    ) -> Result:
        """Flower's `start`, with bounded memory, a first round to resume from, and a call after each round."""
        result = Result(arrays=initial_arrays)

        def evaluate_centrally(number: int) -> None:
            if evaluate_fn and (scores := evaluate_fn(number, result.arrays)) is not None:
                result.evaluate_metrics_serverapp[number] = scores

        if first_round == 1:
            evaluate_centrally(0)
        configs = train_config or ConfigRecord(), evaluate_config or ConfigRecord()
        for done in self.loop.rounds(grid, initial_arrays, range(first_round, num_rounds + 1), timeout, *configs):
            result.arrays = to_record(done.model)
            means = done.training.mean_metrics() | dict(done.extra_metrics)
            result.train_metrics_clientapp[done.number] = MetricRecord({**means})
            if scores := done.evaluation.mean_metrics():
                result.evaluate_metrics_clientapp[done.number] = MetricRecord({**scores})
            evaluate_centrally(done.number)
            if on_round:
                on_round(done)
        return result
