"""The robust aggregators, against their definitions on whole arrays."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import trim_mean

from fedflower.strategies import FileStore, Layout
from fedflower.strategies.aggregators import CentredClipping, Krum, Median, TrimmedMean
from tests.support.quadratic import QuadraticRun, descend


def krum(rows, faulty, kept):
    scores = np.sort(cdist(rows, rows, "sqeuclidean"))[:, 1 : len(rows) - faulty - 1].sum(axis=1)
    return rows[np.argsort(scores)[:kept]].mean(axis=0)


def clipped(rows, centre, radius):
    for _ in range(3):
        lengths = np.linalg.norm(rows - centre, axis=1, keepdims=True)
        centre = centre + np.mean((rows - centre) * np.minimum(1, (radius or np.median(lengths)) / lengths), axis=0)
    return centre


def at_the_server(aggregator, rows, folder, size=None):
    first, store = {"w": np.ones(size or rows.shape[1], np.float32), "count": np.array(0)}, FileStore(folder)
    store.start([first])
    replies = ((client, {"w": row, "count": np.array(client)}, 1.0) for client, row in enumerate(rows))
    return aggregator.of_replies(replies, Layout.of(first), store)


@pytest.fixture(scope="module")
def rows():
    """Wider than a block, with two bad clients that are bad only in the last one."""
    rows = np.random.default_rng(0).normal(size=(12, 400_000)).astype(np.float32)
    rows[[3, 7], -1000:] += 50
    return rows


@pytest.mark.parametrize(
    ("aggregator", "definition"),
    [
        (Median(), lambda rows: np.median(rows, axis=0)),
        (TrimmedMean(0.2), lambda rows: trim_mean(rows, 0.2)),
        (Krum(0.2, 1), lambda rows: krum(rows, 2, 1)),
        (Krum(0.2, 0), lambda rows: krum(rows, 2, 10)),
        (CentredClipping(100.0), lambda rows: clipped(rows, 1.0, 100.0)),
        (CentredClipping(), lambda rows: clipped(rows, 1.0, 0)),
    ],
)
def test_it_follows_its_definition(tmp_path, rows, aggregator, definition):
    found = at_the_server(aggregator, rows, tmp_path)
    np.testing.assert_allclose(found["w"], definition(rows.astype(np.float64)), atol=1e-4)
    assert (found["w"].dtype, found["count"].dtype) == (np.float32, np.int64)
    assert not list(tmp_path.glob("spool-*"))


@pytest.mark.parametrize("aggregator", [Median(), Krum(), CentredClipping()])
def test_memory_is_bounded_for_500_models(tmp_path, aggregator):
    size, rng = 100_000, np.random.default_rng(0)
    tracemalloc.start()
    at_the_server(aggregator, (rng.random(size, np.float32) for _ in range(500)), tmp_path, size)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 110e6 < 500 * 4 * size


@pytest.mark.usefixtures("message_identity")
def test_a_gossip_client_takes_the_median_of_itself_and_its_neighbours():
    run = QuadraticRun(2, strategy="gossip", topology="ring", aggregator="median")
    trained = np.array([descend(np.zeros(64), client, 6) for client in range(6)])
    for client in range(6):
        np.testing.assert_allclose(run.starts[2, client], np.median(trained[[client - 1, client, (client + 1) % 6]], 0))
