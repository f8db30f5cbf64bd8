"""Subclasses as people write them from the manual."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
from flwr.app import RecordDict

from fedflower.base.errors import InputError, RunError
from fedflower.config import Config
from fedflower.strategies import (
    Average,
    DamagedStoreError,
    FedAvg,
    Fleet,
    Gossip,
    Parts,
    Setup,
    Store,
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


class CopiesTheSignature(FedAvg):
    def __init__(self, fleet, fraction_train=1.0, clients_per_round=0, weighting="uniform"):
        super().__init__(fleet, fraction_train, clients_per_round, weighting)
        self.twice = 2 * self.sample_size


class NamesItself(FedAvg):
    @classmethod
    def from_config(cls, config, setup):
        return NamesItself(setup.fleet, config.fraction_train)


class Polyak(FedAvg):
    """It trains from the last aggregate, and has a moving average evaluated."""

    average, trained = 0, None

    def payload(self, server_round, clients):
        return RecordDict({"arrays": to_record(self.trained or self.global_model())})

    def combine(self, server_round, updates):
        self.trained = super().combine(server_round, updates)
        self.average = (self.average + self.trained["w"]) / 2
        return {"w": self.average}


class WithReplacement(FedAvg):
    def select(self, server_round):
        self.extra_metrics["draws"] = np.float32(3)
        return [0, 0, 2]


class Remembers(FedAvg):
    """State in the class's own dict."""

    turns = {}  # noqa: RUF012

    def select(self, server_round):
        client = (sum(self.turns) + 1 + len(self.turns)) % 6
        self.turns[client] = server_round
        return [client]


class StoresItself(FedAvg):
    def __init__(self, fleet):
        super().__init__(fleet)
        self.numbers = iter(range(100))

    def snapshot(self):
        return super().snapshot() | {"next": 2}

    def restore(self, snapshot, layout):
        self.numbers = iter(range(snapshot["next"], 100))
        return super().restore(snapshot, layout)

    def select(self, server_round):
        return [next(self.numbers)]


class OwnAggregation(FedAvg):
    def combine(self, server_round, updates):
        average = Average()
        for update in updates:
            average.add(update.model)
        return average.result()


class Overflows(FedAvg):
    def next_model(self, aggregate):
        return {"w": aggregate["w"] * np.inf}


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
        if server_round % 2:
            return super().payload(server_round, clients)
        return RecordDict({"arrays": to_record(self.global_model())})


class SumsItself(Gossip):
    class client_turn(Turn):
        def start(self):
            return self.neighbours().weighted_sum()


def run(kind, rounds=2, **settings):
    return QuadraticRun(rounds, strategy=f"{__name__}:{kind.__name__}", **settings)


def mean_step(model, clients=range(6)):
    return np.mean([descend(model, client, 6) for client in clients], axis=0)


def resumed(half, rounds):
    snapshot = json.loads(json.dumps(half.strategy.snapshot()))
    strategy = build_strategy(half.config, Setup(Fleet(6, folder=half.strategy.store.folder), None, Structure()))
    arrays = strategy.restore(snapshot, half.strategy.loop.layout)
    result = strategy.start(FakeGrid(half.answer, 6), arrays, rounds, first_round=len(half.results) + 1)
    return strategy, from_record(result.arrays)["w"]


def test_a_constructor_has_its_options_and_keeps_its_own_choices_and_names():
    done = run(ReadsOptions, strategy_options="0.1", fraction_train=0.5)
    assert (done.strategy.beta, done.strategy.weighting, done.strategy.aggregator) == (0.1, "examples", "mean")
    assert len(done.results[-1].training.answered) == 3


def test_the_config_decides_what_a_constructor_leaves_at_its_default():
    strategy = run(CopiesTheSignature, 1, clients_per_round=2, weighting="examples").strategy
    assert (strategy.twice, strategy.weighting) == (4, "examples")


def test_options_are_never_lost_on_the_way_to_a_constructor():
    assert len(run(NamesItself, 1, fraction_train=0.5).results[0].training.answered) == 3
    with pytest.raises(InputError, match=r"must return `cls\(...\)`"):
        run(NamesItself, strategy_options="0.1")


def test_the_evaluated_model_may_differ_from_the_one_that_is_sent():
    first = mean_step(np.zeros(64))
    np.testing.assert_allclose(run(Polyak).final, first / 4 + mean_step(first) / 2)


def test_sampling_with_replacement_counts_each_draw():
    done = run(WithReplacement, 1)
    np.testing.assert_allclose(done.final, mean_step(np.zeros(64), [0, 0, 2]))
    assert (done.traffic[0].total, done.results[0].extra_metrics) == (3 * 2 * 512, {"draws": 3})


def test_state_in_a_class_survives_a_resume_and_stays_out_of_the_class():
    strategy, final = resumed(run(Remembers, 2), 4)
    np.testing.assert_array_equal(final, run(Remembers, 4).final)
    assert (Remembers.turns, strategy.turns) == ({}, {1: 4, 3: 2})


def test_a_strategy_can_store_what_no_checkpoint_holds():
    np.testing.assert_array_equal(resumed(run(StoresItself, 2), 4)[1], run(StoresItself, 4).final)


def test_a_replaced_graph_is_never_resumed_as_the_first():
    strategy = run(Rewires).strategy
    with pytest.raises(InputError, match="keeps `topology`"):
        strategy.restore(strategy.snapshot(), strategy.loop.layout)


def test_the_state_of_an_unknown_part_is_never_dropped():
    strategy = QuadraticRun(1).strategy
    with pytest.raises(DamagedStoreError, match="state of 'masks'"):
        strategy.restore(strategy.snapshot() | {"attributes": {"masks": {"seed": 1}}}, strategy.loop.layout)


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"server_optimizer": "adam"}, {"server-optimizer": {"first", "second", "steps"}}),
        ({"strategy": "scaffold"}, {"strategy": {"without_images"}}),
        ({"strategy": "alone"}, {"strategy": {"_most_examples"}}),
        ({"strategy": "push-sum"}, {"strategy": {"_rounds_missed"}}),
        ({"strategy": "gossip", "compression": "int8"}, {"strategy": {"_rounds_missed"}, "relay": {"rows", "sizes"}}),
        *(({"strategy": name}, {}) for name in ("cyclic", "pfedla", "pooled")),
    ],
)
def test_built_in_parts_are_stored_under_the_names_of_the_releases(settings, names):
    snapshot = QuadraticRun(2, absent={(2, 3)}, **settings).strategy.snapshot()
    assert {part: set(stored) for part, stored in snapshot["attributes"].items() if stored} == names
    assert not snapshot["unstored"]


def test_a_part_that_a_subclass_passes_by_is_refused():
    np.testing.assert_allclose(run(OwnAggregation, 1, compression="float16").final, mean_step(np.zeros(64)), atol=1e-3)
    with pytest.raises(RunError, match="does not use the run's aggregator"):
        run(OwnAggregation, aggregator="median")
    with pytest.raises(RunError, match="does not use the run's server-optimizer"):
        run(OwnAggregation, server_optimizer="adam")
    with pytest.raises(InputError, match="does not use the run's aggregator"):
        run(SumsItself, aggregator="median")


def test_a_model_that_a_strategy_spoils_is_never_stored():
    with pytest.raises(RunError, match=r"after Overflows has combined .* NaN or infinity"):
        run(Overflows)


def test_the_bytes_follow_what_a_gossip_subclass_sends():
    assert [traffic.total for traffic in run(OneNeighbour, topology="full").traffic] == [6 * 512] * 2
    assert [traffic.server for traffic in run(SometimesCentral, 3, topology="ring").traffic] == [0, 2 * 6 * 512, 0]


def test_a_row_must_sum_to_one():
    with pytest.raises(RunError, match=r"sum to 1\.2, not 1"):
        run(OneNeighbour, strategy_options="0.7")


def test_a_rounds_result_cannot_be_changed():
    (result,) = QuadraticRun(1).results
    with pytest.raises(ValueError, match="read-only"):
        result.model["w"][0] = 1
    for mapping in (result.training.metrics, result.training.metrics[0], result.extra_metrics, result.traffic.uploads):
        with pytest.raises(TypeError):
            mapping[0] = 1


class MemoryStore(Store):
    """Shows that the loop and the strategies need nothing but the interface."""

    generation, models, written = "", (), None
    reference = flush = restore = None

    @property
    def is_shared(self):
        return len(self.models) == 1

    def read(self, client=0):
        return self.models[0 if self.is_shared else client]

    def block_reader(self):
        def read(client, name, start, block):
            block[:] = self.models[client][name].reshape(-1)[start : start + len(block)]

        return nullcontext(read)

    def write(self, client, model):
        self.written = (self.written or {}) | {client: self.layout.conform(model)}

    def advance(self, clients=0):
        self.models = {client: self.read(client) for client in range(clients)} | self.written
        self.generation, self.written = str(self.server_round), None

    def discard_unfinished(self):
        self.written = None


@pytest.mark.parametrize("name", ["fedavg", "scaffold", "gossip", "push-sum", "pfedla", "cyclic", "alone"])
def test_any_store_will_do(name):
    on_disk, fleet = QuadraticRun(3, absent={(2, 1)}, strategy=name, topology="ring"), Fleet(6, quorum=0)
    fleet.store, on_disk.states = MemoryStore(), {}
    strategy = build_strategy(on_disk.config, Setup(fleet, getattr(on_disk.strategy, "topology", None), Structure()))
    result = strategy.start(FakeGrid(on_disk.answer, 6), to_record({"w": np.zeros(64)}), 3)
    np.testing.assert_array_equal(from_record(result.arrays)["w"], on_disk.final)


def test_two_runs_of_one_class_keep_their_own_options():
    first, second = (
        Parts(Config.parse({"strategy": f"{__name__}:ReadsOptions", "strategy-options": text})).strategy
        for text in ("0.1", "0.2")
    )
    assert (first(4).beta, second(4).beta, ReadsOptions(4).beta) == (0.1, 0.2, 0.9)
