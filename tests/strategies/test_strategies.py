"""The strategies alone, with a ClientApp that only adds numbers."""

import weakref

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import Strategy
from hypothesis import given
from hypothesis import strategies as st

from fedflower.strategies import (
    CyclicTransfer,
    DamagedStoreError,
    FedAvg,
    Fleet,
    FleetError,
    Gossip,
    Layout,
    PFedLA,
    QuorumError,
    ReplyWriter,
    WindowedGrid,
    from_record,
    sample_size,
    starting_model,
    to_record,
)
from fedflower.strategies.hypernetwork import Hypernetwork
from fedflower.topologies import KINDS, build
from tests.support.fake_grid import FakeGrid

pytestmark = pytest.mark.usefixtures("message_identity")

SHIFTS = np.random.default_rng(0).normal(size=(200, 5))


def zeros():
    return to_record({"w": np.zeros(5)})


class Clients:
    """Adds the client's own shift, in the rounds given, and remembers what each client got."""

    def __init__(self, moves_in=None, faults=None):
        self.moves_in, self.faults = moves_in, faults or {}
        self.started_from, self.records = {}, {}

    def __call__(self, message, context):
        client, number = context.node_config["partition-id"], message.content["config"]["server-round"]
        model = starting_model(message.content)
        self.started_from[number, client], self.records[number, client] = model["w"], set(message.content)
        trained = model["w"] + SHIFTS[client] * (self.moves_in is None or number in self.moves_in)
        fault = self.faults.get((number, client))
        if isinstance(fault, Exception):
            raise fault
        if isinstance(fault, str):
            return None
        reply = ReplyWriter(message.content)
        reply.add(0, MetricRecord({"num-examples": client + 1}), {"w": trained if fault is None else fault})
        return Message(reply.content, reply_to=message)

    def starts(self, number, count):
        return np.array([self.started_from[number, client] for client in range(count)])


def outcome(strategy, clients, rounds, **options):
    result = strategy.start(FakeGrid(clients, strategy.fleet.num_clients), zeros(), rounds, **options)
    return from_record(result.arrays)["w"], result


@pytest.mark.parametrize("shares_disk", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_gossip_without_learning_multiplies_by_the_matrix(kind, shares_disk):
    graph, clients, fleet = build(kind, 12), Clients(moves_in=[1]), Fleet(12)
    fleet.shares_disk = shares_disk
    mean, result = outcome(Gossip(graph, fleet), clients, 3)
    once = graph.matrix(2).toarray() @ SHIFTS[:12]
    twice = graph.matrix(3).toarray() @ once
    np.testing.assert_allclose(clients.starts(2, 12), once, atol=1e-14)
    np.testing.assert_allclose(clients.starts(3, 12), twice, atol=1e-14)
    np.testing.assert_allclose(mean, SHIFTS[:12].mean(axis=0), atol=1e-14)
    assert result.train_metrics_clientapp[3]["consensus_distance"] == pytest.approx(twice.var(axis=0).sum(), abs=1e-12)


def test_multi_gossip_multiplies_by_a_power_and_pays_for_each_step():
    clients, strategy = Clients(moves_in=[1]), Gossip(build("ring", 12).power(3))
    outcome(strategy, clients, 2, on_round=(results := []).append)
    step = (np.eye(12) + np.roll(np.eye(12), 1, 0) + np.roll(np.eye(12), -1, 0)) / 3
    np.testing.assert_allclose(clients.starts(2, 12), step @ step @ step @ SHIFTS[:12], atol=1e-14)
    assert results[-1].traffic.total == 12 * 2 * 3 * 40


def test_a_client_gets_its_neighbours_models_and_no_others():
    clients = Clients()
    outcome(Gossip(build("ring", 6)), clients, 2)
    assert clients.records[2, 0] == {"config", "mixture", "model.5", "model.0", "model.1"}
    assert clients.records[2, 3] == {"config", "mixture", "model.2", "model.3", "model.4"}


def test_gossip_on_the_full_graph_is_fedavg_with_everyone():
    gossip, _ = outcome(Gossip(build("full", 40)), Clients(), 3)
    np.testing.assert_allclose(gossip, outcome(FedAvg(40), Clients(), 3)[0], atol=1e-14)


def test_a_missing_neighbours_weight_moves_to_the_client_itself():
    clients = Clients(moves_in=[1], faults={(1, 1): RuntimeError("flat battery")})
    strategy = Gossip(build("ring", 5))
    outcome(strategy, clients, 2)
    np.testing.assert_allclose(clients.started_from[2, 0], (2 * SHIFTS[0] + SHIFTS[4]) / 3)
    np.testing.assert_allclose(clients.started_from[2, 1], (SHIFTS[0] + 0 + SHIFTS[2]) / 3)
    np.testing.assert_allclose(clients.started_from[2, 3], SHIFTS[2:5].mean(axis=0))


@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize(
    "make", [lambda: FedAvg(7, 0.5), lambda: Gossip(build("exp", 7)), lambda: CyclicTransfer(7), lambda: PFedLA(7)]
)
def test_flowers_stock_start_gives_the_same_bits(make, windowed):
    grid = FakeGrid(Clients(), 7)
    stock = Strategy.start(make(), WindowedGrid(grid, 2) if windowed else grid, zeros(), 3)
    expected, _ = outcome(make(), Clients(), 3)
    assert expected.any()
    np.testing.assert_array_equal(from_record(stock.arrays)["w"], expected)


def test_few_messages_live_at_once_under_the_stock_start():
    living, most = weakref.WeakSet(), []

    def client_app(message, context):
        living.add(message)
        most.append(len(living))
        return Clients()(message, context)

    grid = FakeGrid(client_app, 200)
    Strategy.start(Gossip(build("ring", 200)), WindowedGrid(grid, 4), zeros(), 2)
    assert len(most) == 400
    assert max(most) <= 6
    assert grid.most_in_flight <= 4


def test_a_stock_client_app_works_and_counters_stay_integers():
    def client_app(message, context):
        weight, counter = message.content["arrays"].to_numpy_ndarrays()
        client = context.node_config["partition-id"]
        arrays = ArrayRecord([np.asarray(weight + client), np.asarray(counter + 10 * client)])
        content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": [1, 1, 2][client], "loss": 1.0 * client})}
        return Message(RecordDict(content), reply_to=message)

    first = ArrayRecord([np.zeros(2, np.float32), np.array(0)])
    result = FedAvg(3, weighting="examples").start(FakeGrid(client_app, 3), first, 1)
    weight, counter = result.arrays.to_numpy_ndarrays()
    assert (weight.tolist(), weight.dtype, counter.tolist(), counter.dtype) == ([1.25] * 2, np.float32, 20, np.int64)
    assert result.train_metrics_clientapp[1]["loss"] == 1.25


@pytest.mark.parametrize(
    ("clients", "fraction", "count", "expected"),
    [(100, 0.29, 0, 29), (100, 0.285, 0, 29), (100, 0.001, 0, 1), (3, 1.0, 0, 3), (100, 0.1, 7, 7)],
)
def test_sample_size(clients, fraction, count, expected):
    assert sample_size(clients, fraction, count) == expected


@given(seed=st.integers(0, 2**32 - 1), number=st.integers(1, 1000))
def test_sampling_depends_on_seed_and_round_alone(seed, number):
    chosen = FedAvg(Fleet(100, seed=seed), 0.1).select(number)
    assert chosen == sorted(set(chosen)) == FedAvg(Fleet(100, seed=seed), 0.1).select(number)
    assert len(chosen) == 10
    assert chosen != FedAvg(Fleet(100, seed=seed), 0.1).select(number + 1)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (np.full(5, np.nan), "NaN or infinity"),
        (np.array([0, 0, np.inf, 0, 0]), "NaN or infinity"),
        (np.zeros(1), "wrong shape"),
        (np.zeros(5, np.int64), "wrong shape"),
        (RuntimeError("flat battery"), "flat battery"),
        ("silence", "no reply before the deadline"),
    ],
)
@pytest.mark.parametrize("make", [lambda: FedAvg(3), lambda: Gossip(build("full", 3))])
def test_a_bad_reply_is_named_and_never_averaged(make, fault, reason):
    timeout = 3 if isinstance(fault, str) else 600  # a busy machine must not make a good client late
    mean, _ = outcome(make(), Clients(faults={(1, 1): fault}), 1, timeout=timeout, on_round=(results := []).append)
    np.testing.assert_allclose(mean, SHIFTS[[0, 2]].mean(axis=0))
    assert list(results[0].training.failures) == [1]
    assert reason in results[0].training.failures[1]


def test_below_the_quorum_the_stored_models_stay():
    strategy = FedAvg(Fleet(4, quorum=0.75))
    with pytest.raises(QuorumError, match=r"Round 2: 2 of 4 .* quorum is 3.*boom \(2\)"):
        outcome(strategy, Clients(faults={(2, 0): RuntimeError("boom"), (2, 3): RuntimeError("boom")}), 3)
    np.testing.assert_allclose(strategy.store.read()["w"], SHIFTS[:4].mean(axis=0))


@pytest.mark.parametrize("make", [FedAvg, CyclicTransfer, PFedLA, lambda fleet: Gossip(build("ring", 1), fleet)])
def test_a_round_that_nobody_answers_changes_nothing(make):
    mean, _ = outcome(make(Fleet(1, quorum=0)), Clients(faults={(2, 0): RuntimeError("boom")}), 2)
    np.testing.assert_allclose(mean, SHIFTS[0])


def test_missing_nodes_end_the_wait():
    with pytest.raises(FleetError, match="Only 2 nodes"):
        FedAvg(Fleet(3, join_timeout=0.1)).start(FakeGrid(Clients(), 2), zeros(), 1)


def test_an_error_is_tried_again():
    clients = Clients(faults={(1, 0): RuntimeError("the worker died")})

    def dies_once(message, context):
        try:
            return clients(message, context)
        finally:
            clients.faults = {}

    result = FedAvg(2).start(WindowedGrid(FakeGrid(dies_once, 2), retries=1), zeros(), 1)
    np.testing.assert_allclose(from_record(result.arrays)["w"], SHIFTS[:2].mean(axis=0))


def test_cyclic_transfer_passes_one_model_along_and_over_a_failure():
    clients = Clients(faults={(1, 1): np.full(5, np.nan)})
    final, _ = outcome(CyclicTransfer(4), clients, 2)
    np.testing.assert_allclose(clients.started_from[1, 3], SHIFTS[0] + SHIFTS[2])
    np.testing.assert_allclose(final, 2 * SHIFTS[:4].sum(axis=0) - SHIFTS[1])


def shares_by_torch(flat, layers, clients):
    hidden, rows = flat[:100], flat[100:].view(-1, 101)
    for matrix in rows.split([100, 100, 100, layers * clients]):
        hidden = torch.relu(matrix[:, :100] @ hidden + matrix[:, 100])
    return hidden.view(layers, clients) / hidden.view(layers, clients).sum(1, keepdim=True)


def test_pfedla_follows_autograd():
    clients, fleet = Clients(), Fleet(3)
    outcome(PFedLA(fleet, learning_rate=0.5, layers=[("w", slice(0, 2)), ("w", slice(2, 5))]), clients, 3)

    networks = [torch.tensor(Hypernetwork.random(2, 3, fleet.generator(2, client)).flat) for client in range(3)]
    models, shifts = torch.zeros(3, 5, dtype=torch.float64), torch.tensor(SHIFTS[:3])
    for number in (1, 2, 3):
        sent = []
        for client, flat in enumerate(networks):
            shares = shares_by_torch(flat.requires_grad_(), 2, 3)
            sent.append(torch.cat([shares[0] @ models[:, :2], shares[1] @ models[:, 2:]]))
            networks[client] = (flat + 0.5 * torch.autograd.grad(sent[-1], flat, shifts[client])[0]).detach()
        models = torch.stack(sent).detach()
        np.testing.assert_allclose(clients.starts(number, 3), models, atol=1e-12)
        models = models + shifts


def test_a_snapshot_resumes_with_its_missing_clients_and_notices_damage(tmp_path):
    def strategy():
        return Gossip(build("ring", 5), Fleet(5, folder=tmp_path))

    faults = {(2, 1): RuntimeError("boom")}
    outcome(first := strategy(), Clients(faults=faults), 2)
    snapshot, layout = first.snapshot(), Layout.of({"w": np.zeros(5)})
    (file,) = tmp_path.iterdir()
    content = file.read_bytes()

    second = strategy()
    result = second.start(FakeGrid(Clients(), 5), second.restore(snapshot, layout), 4, first_round=3)
    unbroken, _ = outcome(Gossip(build("ring", 5)), Clients(faults=faults), 4)
    np.testing.assert_array_equal(from_record(result.arrays)["w"], unbroken)

    for damage in (content[:-70], b"\1" + content[1:]):
        file.write_bytes(damage)
        with pytest.raises(DamagedStoreError, match=file.name):
            strategy().restore(snapshot, layout)


def test_a_silent_client_does_not_use_up_the_time_of_those_behind_the_window():
    grid, results = WindowedGrid(FakeGrid(Clients(faults={(1, 1): "silence"}), 20), 3), []
    FedAvg(20).start(grid, zeros(), 1, timeout=3, on_round=results.append)
    assert list(results[0].training.failures) == [1]


@pytest.mark.parametrize("shares_disk", [False, True])
def test_gossip_mixes_large_arrays_scalars_and_counters(shares_disk):
    large, starts = np.random.default_rng(0).normal(size=(4, 300, 500)).astype(np.float32), {}

    def client_app(message, context):
        client, reply = context.node_config["partition-id"], ReplyWriter(message.content)
        starts[client] = starting_model(message.content)
        reply.add(
            0, MetricRecord(), {"a": large[client], "b": np.array(1.0 * client), "n": np.array([client, -client])}
        )
        return Message(reply.content, reply_to=message)

    fleet = Fleet(4)
    fleet.shares_disk = shares_disk
    first = to_record({"a": large[0], "b": np.array(0.0), "n": np.array([0, 0])})
    Gossip(build("star", 4), fleet).start(FakeGrid(client_app, 4), first, 2)
    np.testing.assert_allclose(starts[0]["a"], large.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(starts[2]["a"], 0.25 * large[0] + 0.75 * large[2], atol=1e-6)
    assert (starts[2]["b"].tolist(), starts[2]["n"].tolist()) == (1.5, [2, 0])
