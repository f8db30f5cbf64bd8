"""Built-in graphs, mixing weights and spectra."""

import base64
import json
import math
import re
import tracemalloc
import zlib

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedflower.topologies import (
    KINDS,
    TopologyError,
    build,
    from_graph,
    from_matrix,
    from_text,
    kappa,
    monotone_kappa,
    to_text,
)

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)

# Degree, lambda and kappa for 16, 100, 200 and 500 clients.
SPECTRA = {
    "ring": [(2, 0.949253, 51.63), (2, 0.998684, 1879.05), (2, 0.999671, 7486.99), (2, 0.999947, 46695.31)],
    "grid": [(4, 0.6, 9.01), (4, 0.923607, 35.09), (4, 0.980423, 129.74), (4, 0.987433, 200.44)],
    "exp": [(7, 0.5, 8.11), (14, 0.733333, 11.84), (16, 0.764706, 13.05), (18, 0.789474, 14.27)],
    "exp-directed": [(4, 0.6, 9.01), (7, 0.75, 12.44), (8, 0.777778, 13.66), (9, 0.8, 14.89)],
    "star": [(15, 0.9375, 42.37), (99, 0.99, 251.03), (199, 0.995, 498.27), (499, 0.998, 1238.20)],
    "full": [(15, 0, 0), (99, 0, 0), (199, 0, 0), (499, 0, 0)],
}


def dense(topology, server_round=1):
    return topology.matrix(server_round).toarray()


@pytest.mark.parametrize("kind", SPECTRA)
def test_spectra_match_the_reference_values(kind):
    for size, (degree, lambda_, expected_kappa) in zip((16, 100, 200, 500), SPECTRA[kind], strict=True):
        topology = build(kind, size)
        assert topology.degree == degree
        assert topology.lambda_ == pytest.approx(lambda_, abs=1e-6)
        assert topology.spectral_gap == pytest.approx(1 - lambda_, abs=1e-6)
        assert topology.kappa() == pytest.approx(expected_kappa, abs=0.006)


@quick
@given(st.sampled_from(KINDS), st.integers(1, 40), st.integers(0, 2**32 - 1))
def test_every_kind_is_a_mixing_matrix_with_the_lambda_it_states(kind, size, seed):
    topology = build(kind, size, seed=seed)
    matrix = dense(topology)
    assert (matrix >= 0).all()
    np.testing.assert_allclose([matrix.sum(axis=0), matrix.sum(axis=1)], 1)
    assert topology.degree == np.count_nonzero(matrix, axis=1).max() - 1
    assert topology.lambda_ < 1
    if kind not in ("exp-directed", "one-peer-exp"):
        assert (matrix == matrix.T).all()
    if kind != "one-peer-exp":
        assert topology.lambda_ == pytest.approx(np.linalg.norm(matrix - 1 / size, 2), abs=1e-9)


@quick
@given(st.sampled_from(KINDS), st.integers(1, 24), st.integers(1, 4), st.integers(1, 9))
def test_a_power_is_the_product_of_its_steps(kind, size, steps, server_round):
    topology = build(kind, size)
    product, received = np.eye(size), np.zeros(size)
    for step in range((server_round - 1) * steps + 1, server_round * steps + 1):
        product = dense(topology, step) @ product
        received += np.count_nonzero(dense(topology, step), axis=1) - 1
    power = topology.power(steps)
    for client in range(size):
        sources, weights = power.row(client, server_round)
        assert sources.tolist() == np.flatnonzero(product[client]).tolist()
        np.testing.assert_allclose(weights, product[client, sources])
    assert power.step_degrees(server_round).tolist() == received.tolist()
    assert (power.steps, power.degree) == (steps, topology.degree)
    assert power.lambda_ == pytest.approx(topology.lambda_**steps, abs=1e-9)


@pytest.mark.parametrize(
    ("kind", "size", "server_round", "sources"),
    [
        ("ring", 10, 1, [0, 1, 9]),
        ("grid", 12, 1, [0, 1, 3, 4, 8]),
        ("grid", 13, 1, [0, 1, 4, 9, 12]),
        ("exp", 10, 1, [0, 1, 2, 4, 6, 8, 9]),
        ("exp-directed", 10, 1, [0, 1, 2, 4, 8]),
        ("one-peer-exp", 10, 3, [0, 4]),
        ("one-peer-exp", 10, 5, [0, 1]),
    ],
)
def test_neighbours_of_client_zero(kind, size, server_round, sources):
    assert build(kind, size).row(0, server_round)[0].tolist() == sources


def test_departures_are_noted():
    assert "torus" in build("grid", 13).notes[0]
    assert "outside" in build("exp-directed", 8).notes[0]
    assert build("grid", 12).notes == ()


def test_one_peer_averages_exactly_in_a_cycle_of_powers_of_two():
    assert (dense(build("one-peer-exp", 16).power(4)) == 1 / 16).all()


def test_metropolis_hastings_on_a_path():
    np.testing.assert_allclose(dense(from_graph(nx.path_graph(3))) * 3, [[2, 1, 0], [1, 1, 1], [0, 1, 2]])


def test_self_loops_and_repeated_edges_do_not_count():
    graph = nx.MultiGraph([(2, 1), (1, 2), (0, 1), (0, 0)])
    assert (dense(from_graph(graph)) == dense(from_graph(nx.path_graph(3)))).all()


def test_weights_that_do_not_mix_are_replaced_and_zero_is_no_link():
    graph = nx.Graph([(0, 1, {"weight": 7}), (1, 2, {"weight": 3}), (0, 2, {"weight": 0})])
    topology = from_graph(graph)
    assert (dense(topology) == dense(from_graph(nx.path_graph(3)))).all()
    assert "replace" in topology.notes[0]


@pytest.mark.parametrize("degree", [2, 3, 6, 9, 17])
def test_a_regular_graph_has_one_weight_to_the_bit(degree):
    assert set(build("random-regular", 20, degree=degree).matrix().data) == {1 / (degree + 1)}


@pytest.mark.parametrize("kind", ["random-regular", "small-world"])
def test_the_seed_decides_a_random_graph(kind):
    first, again, other = (dense(build(kind, 40, seed=seed)) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()


def test_the_largest_full_graph_needs_no_matrix():
    tracemalloc.start()
    topology = build("full", 20_000).power(3)
    sources, weights = topology.row(123, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert (sources == np.arange(20_000)).all()
    assert set(weights) == {1 / 20_000}
    assert topology.kappa() == 0


def test_large_spectra_match_closed_forms():
    assert build("ring", 20_000).spectral_gap == pytest.approx((2 - 2 * math.cos(2 * math.pi / 20_000)) / 3, rel=1e-6)
    assert build("star", 20_000).spectral_gap == pytest.approx(1 / 20_000, rel=1e-6)
    path = from_graph(nx.path_graph(4000))
    assert path.spectral_gap == pytest.approx((2 - 2 * math.cos(math.pi / 4000)) / 3, rel=1e-6)


def test_a_negative_eigenvalue_can_set_lambda():
    assert from_matrix([[0.1, 0.9], [0.9, 0.1]]).lambda_ == pytest.approx(0.8)
    odd_cycle = from_matrix(nx.to_scipy_sparse_array(nx.cycle_graph(3001)) / 2)
    assert odd_cycle.spectral_gap == pytest.approx(1 - math.cos(math.pi / 3001), rel=1e-5)


def test_kappa_at_its_edges():
    for kind, size in [("ring", 1), ("ring", 2), ("ring", 3), ("star", 2), ("exp", 5), ("exp", 7)]:
        assert build(kind, size).kappa() == 0
    assert kappa(1e-16) == monotone_kappa(1e-16) == 0
    assert kappa(0.01) > 50
    assert monotone_kappa(0.01) == pytest.approx(7.82, abs=0.005)
    assert monotone_kappa(0.6) == kappa(0.6)
    assert kappa(1) == math.inf
    with pytest.raises(ValueError, match="alpha"):
        kappa(0.5, alpha=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build("ring", 0), "between 1 and 20,000"),
        (lambda: build("ring", 20_001), "between 1 and 20,000"),
        (lambda: build("wheel", 5), "Unknown kind"),
        (lambda: build("random-regular", 9, degree=3), "even degree"),
        (lambda: build("random-regular", 20_000, degree=1000), "limit"),
        (lambda: build("small-world", 9, degree=3), "must be even"),
        (lambda: build("ring", 5).row(5, 1), "no client 5"),
        (lambda: build("ring", 5).row(0, 0), "no round 0"),
        (lambda: from_graph(nx.Graph([("a", "b"), ("b", "c"), ("x", "y")])), "disconnected.*'x'"),
        (lambda: from_graph(nx.DiGraph([(0, 1)])), "not symmetric"),
        (lambda: from_graph(nx.Graph()), "0 nodes"),
        (lambda: from_matrix([[0.5, 0.5]]), "square"),
        (lambda: from_matrix([[1.5, -0.5], [-0.5, 1.5]]), "-0.5"),
        (lambda: from_matrix([[np.nan, 1], [1, 0]]), "finite"),
        (lambda: from_matrix([[0.5, 0.5], [0.5, 0.2]]), "'1' sums to 0.7"),
        (lambda: from_matrix(nx.to_numpy_array(nx.cycle_graph(4)) / 2), "eigenvalue is -1"),
    ],
)
def test_bad_graphs_are_refused(make, message):
    with pytest.raises(TopologyError, match=message):
        make()


@quick
@given(st.sampled_from(KINDS), st.integers(1, 20), st.integers(1, 2))
def test_text_restores_every_bit(kind, size, steps):
    topology = build(kind, size).power(steps)
    text = to_text(topology)
    restored = from_text(text)
    assert re.fullmatch(r"[A-Za-z0-9_=-]+", text)
    assert (dense(restored, 2) == dense(topology, 2)).all()
    assert (restored.name, restored.node_names, restored.notes) == (kind, topology.node_names, topology.notes)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "Upgrade"), ({"weights": [0.9] * 10}, "sums to"), ({"column_gaps": [9] * 10}, "damaged")],
)
def test_altered_text_is_refused(change, message):
    content = json.loads(zlib.decompress(base64.urlsafe_b64decode(to_text(build("star", 4)))))
    text = base64.urlsafe_b64encode(zlib.compress(json.dumps(content | change).encode())).decode()
    with pytest.raises(TopologyError, match=message):
        from_text(text)
