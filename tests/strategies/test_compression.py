"""The codecs, error feedback and CHOCO, with their bytes counted by hand."""

import numpy as np
import pytest

from fedflower.config import Config
from fedflower.strategies import Parts, Structure
from fedflower.strategies.codecs import Float16, Int8, Sign, TopK
from fedflower.strategies.codecs.base import Compressor
from tests.support.quadratic import QuadraticRun, descend, ring

pytestmark = pytest.mark.usefixtures("message_identity")

VALUES = np.random.default_rng(0).normal(size=70_000).astype(np.float32)
TOP_QUARTER = {"compression": "top-k", "top-k-share": 0.25}
DENSE, SPARSE = 64 * 8, 16 * (8 + 1)  # 16 of 64 doubles, with a byte for each position


def by_block(rule):
    return np.concatenate([rule(VALUES[start : start + 256]) for start in range(0, len(VALUES), 256)])


def top(values, count):
    return np.where(np.abs(values) >= np.sort(np.abs(values))[-count], values, 0)


@pytest.mark.parametrize(
    ("codec", "expected", "size"),
    [
        (Float16(), lambda: VALUES.astype(np.float16), 2 * 70_000),
        (Int8(), lambda: by_block(lambda b: np.rint(b / (step := np.abs(b).max() / 127)) * step), 70_000 + 4 * 274),
        (Sign(), lambda: by_block(lambda block: np.sign(block) * np.abs(block).mean()), 70_000 // 8 + 4 * 274),
        (TopK(0.01), lambda: top(VALUES, 700), 700 * (4 + 4)),
    ],
)
def test_a_codec_follows_its_definition(codec, expected, size):
    payload = codec.encode(VALUES, np.random.default_rng(0))
    np.testing.assert_allclose(codec.decode(payload, len(VALUES)), expected(), atol=1e-6)
    assert sum(array.nbytes for array in payload.values()) == size
    assert not codec.decode(codec.encode(0 * VALUES, np.random.default_rng(0)), len(VALUES)).any()


def test_dormant_weights_and_running_statistics_travel_exactly():
    codec = Sign()
    codec.structure = Structure(array="weights", statistics=slice(900, 1000), dormant=[5, 70])
    change = {"weights": VALUES[:1000], "counters": np.array([7])}
    arrived = Compressor(codec).decode(Compressor(codec).encode(change, np.random.default_rng(0)), change)
    assert np.flatnonzero(arrived["weights"] == change["weights"]).tolist() == [5, 70, *range(900, 1000)]
    assert arrived["counters"].tolist() == [7]


def test_fedavg_feeds_the_error_back():
    run = QuadraticRun(5, absent={(3, 2)}, **TOP_QUARTER)
    model, lost = np.zeros(64), np.zeros((6, 64))
    for number in range(1, 6):
        sent = []
        for client in (client for client in range(6) if (number, client) != (3, 2)):
            change = descend(model, client, 6) - model + lost[client]
            sent.append(top(change, 16))
            lost[client] = change - sent[-1]
        model = model + np.mean(sent, axis=0)
    np.testing.assert_allclose(run.final, model, atol=1e-13)
    assert run.carried[4, 0] == (DENSE, SPARSE)
    assert (run.traffic[3].uploaded, run.traffic[3].total) == (6 * SPARSE, 6 * (DENSE + SPARSE))


@pytest.mark.parametrize("absent", [set(), {(3, 2)}, {(1, 0), (4, 1), (5, 1)}])
def test_gossip_follows_choco_and_a_client_that_was_away_gets_back_in_step(absent):
    run = QuadraticRun(8, absent=absent, strategy="gossip", topology="ring", consensus_step=0.4, **TOP_QUARTER)
    own, public = np.zeros((2, 6, 64))
    for number in range(1, 9):
        starts = own + 0.4 * (ring(6) @ public - public)
        for client in (client for client in range(6) if (number, client) not in absent):
            np.testing.assert_allclose(run.starts[number, client], starts[client], atol=1e-13)
            own[client] = descend(starts[client], client, 6)
            public[client] += top(own[client] - public[client], 16)
    np.testing.assert_allclose(run.final, public.mean(axis=0), atol=1e-13)


def test_the_bytes_of_gossip_are_those_in_the_messages_with_the_catching_up():
    run = QuadraticRun(5, absent={(3, 2)}, strategy="gossip", topology="ring", **TOP_QUARTER)
    by_hand = [6 * DENSE, 12 * SPARSE, 10 * SPARSE, 2 * DENSE + 8 * SPARSE, 12 * SPARSE]
    assert [traffic.total for traffic in run.traffic] == by_hand
    assert [sum(got for (n, _), (got, _) in run.carried.items() if n == number) for number in range(1, 6)] == by_hand
    assert {sent for _, sent in run.carried.values()} == {SPARSE}


def test_a_clients_memory_does_not_grow_with_its_degree():
    for topology in ("ring", "full"):
        run = QuadraticRun(3, num_clients=12, strategy="gossip", topology=topology, **TOP_QUARTER)
        assert {sum(array.nbytes for array in kept.values()) for kept, _ in run.states.values()} == {3 * DENSE}


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ({"compression": "top-k", "top-k-share": 0.04, "topology": "ring"}, 0.3),
        ({"compression": "top-k", "top-k-share": 0.04, "topology": "grid"}, 0.2),
        ({"compression": "top-k", "top-k-share": 0.81, "topology": "ring"}, 1),
        ({"compression": "sign"}, 0.7),
        ({"compression": "sign", "consensus-step": 0}, 0.4),
        ({"compression": "sign", "strategy": "gradient-tracking"}, 0.7),
        ({"compression": "sign", "strategy": "outer_momentum:OuterMomentum"}, 0.7),
        ({"compression": "int8"}, 1),
    ],
)
def test_the_consensus_step_suits_codec_and_graph_and_stored_runs_keep_theirs(settings, step):
    config = Config.parse({"strategy": "gossip", **settings}).pinned()
    assert Parts(config).compressor().codec.consensus_step == step and not config.is_auto("consensus-step")
