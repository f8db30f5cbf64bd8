"""Subclasses as people write them, some of them against the first release."""

import json

import numpy as np
import pytest
from flwr.app import MetricRecord, RecordDict

from fedflower.base.errors import InputError, RunError
from fedflower.strategies import (
    Average,
    FedAvg,
    Fleet,
    Gossip,
    Setup,
    Structure,
    Turn,
    build_strategy,
    from_record,
    to_record,
)
from fedflower.topologies import build
from tests.support.fake_grid import FakeGrid
from tests.support.quadratic import QuadraticRun, descend

pytestmark = pytest.mark.usefixtures("message_identity")


class ReadsOptions(FedAvg):
    def __init__(self, fleet):
        super().__init__(fleet, weighting="examples")
        self.beta, self.aggregator, self.compressor = float(self.options or 0.9), "mean", np.round


class Polyak(FedAvg):
    """It trains from the stored model, and has a moving average evaluated."""

    average = 0

    def payload(self, server_round, clients):
        return RecordDict({"arrays": to_record(self.store.current.read(0))})

    def combine(self, server_round, updates):
        self.average = (self.average + super().combine(server_round, updates)["w"]) / 2
        return {"w": self.average}


class WithReplacement(FedAvg):
    def begin(self, model):
        super().begin(model)
        self.chosen = [0, 0, 2]

    def select(self, server_round):
        self.extra_metrics["draws"] = np.float32(3)
        return self.chosen


class Remembers(FedAvg):
    """State in the class's own dict, and a choice that depends on the round before."""

    turns = {}  # noqa: RUF012

    def select(self, server_round):
        client = (max(self.training.metrics) + 1 + len(self.turns)) % 6 if hasattr(self, "training") else 0
        self.turns[client] = server_round
        return [client]


class OwnAggregation(FedAvg):
    def aggregate_train(self, server_round, replies):
        average = Average()
        for update in self.training.updates(replies, self.layout):
            average.add(update.model)
        return to_record(average.result()), MetricRecord()


class Rewires(Gossip):
    def __init__(self, topology, gamma=0.5, fleet=None):
        super().__init__(topology, fleet)

    def combine(self, server_round, updates):
        self.topology = build("full", 6)
        return super().combine(server_round, updates)


class OneNeighbour(Gossip):
    def mixing_row(self, client, server_round):
        return [client, (client + 1) % 6], [0.5, float(self.options or 0.5)]


class SometimesCentral(Gossip):
    def payload(self, server_round, clients):
        return super().payload(server_round, clients) if server_round % 2 else RecordDict({"arrays": self._latest})


class SumsItself(Gossip):
    class client_turn(Turn):
        def start(self):
            return self.neighbours().weighted_sum()


def run(kind, rounds=2, **settings):
    return QuadraticRun(rounds, strategy=f"{__name__}:{kind.__name__}", **settings)


def mean_step(model, clients=range(6)):
    return np.mean([descend(model, client, 6) for client in clients], axis=0)


def test_a_constructor_has_its_options_and_keeps_its_own_choices_and_names():
    strategy = run(ReadsOptions, strategy_options="0.1", fraction_train=0.5).strategy
    assert (strategy.beta, strategy.weighting, strategy.aggregator) == (0.1, "examples", "mean")
    assert len(strategy.training.answered) == 3


def test_the_evaluated_model_may_differ_from_the_one_that_is_sent():
    first = mean_step(np.zeros(64))
    np.testing.assert_allclose(run(Polyak).final, first / 4 + mean_step(first) / 2)


def test_sampling_with_replacement_counts_each_draw():
    done = run(WithReplacement, 1)
    np.testing.assert_allclose(done.final, mean_step(np.zeros(64), [0, 0, 2]))
    assert (done.traffic[0].total, done.strategy.extra_metrics) == (3 * 2 * 512, {"draws": 3})
    assert WithReplacement(6).round_cost(512).clients == 6


def test_state_in_a_class_and_the_last_rounds_metrics_survive_a_resume():
    half, whole = run(Remembers, 2), run(Remembers, 4)
    snapshot = json.loads(json.dumps(half.strategy.snapshot()))
    resumed = build_strategy(half.config, Setup(Fleet(6, folder=half.strategy.store.folder), None, Structure()))
    arrays = resumed.restore(snapshot, half.strategy.layout)
    result = resumed.start(FakeGrid(half.answer, 6), arrays, 4, first_round=3)
    np.testing.assert_array_equal(from_record(result.arrays)["w"], whole.final)
    assert (Remembers.turns, resumed.turns) == ({}, {0: 1, 2: 2, 5: 3, 3: 4})


def test_a_replaced_graph_is_never_resumed_as_the_first():
    strategy = run(Rewires).strategy
    with pytest.raises(InputError, match="replaced `topology`"):
        strategy.restore(strategy.snapshot(), strategy.layout)


def test_a_part_that_a_subclass_passes_by_is_refused():
    np.testing.assert_allclose(run(OwnAggregation, 1, compression="float16").final, mean_step(np.zeros(64)), atol=1e-3)
    with pytest.raises(RunError, match="does not use the run's aggregator"):
        run(OwnAggregation, aggregator="median")
    with pytest.raises(InputError, match="does not use the run's aggregator"):
        run(SumsItself, aggregator="median")


def test_the_bytes_follow_what_a_gossip_subclass_sends():
    assert [traffic.total for traffic in run(OneNeighbour, topology="full").traffic] == [6 * 512] * 2
    assert [traffic.server for traffic in run(SometimesCentral, 3, topology="ring").traffic] == [0, 2 * 6 * 512, 0]


def test_a_row_must_sum_to_one():
    with pytest.raises(RunError, match=r"sum to 1\.2, not 1"):
        run(OneNeighbour, strategy_options="0.7")
