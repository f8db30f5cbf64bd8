"""Graphs as push-sum reads them: an edge leads from its source to its target, and from a row to a column."""

import json
import random

import networkx as nx
import numpy as np
import pytest

from fedflower.strategies import Gossip
from fedflower.topologies import TopologyError, from_graph, from_text, read_topology, to_text
from tests.support.graphs import links_of

LINKS = {("a", "b"), ("b", "c"), ("c", "a"), ("a", "c")}
GRAPH = nx.DiGraph(sorted(LINKS))
# A column per sender: a keeps a third, and gives a third each to b and c.
SHARES = np.array([[2, 0, 3], [2, 3, 0], [2, 3, 3]]) / 6


@pytest.fixture
def read(tmp_path):
    def read_content(content, name="graph.csv"):
        (tmp_path / name).write_text(content)
        return read_topology(tmp_path / name, directed=True)

    return read_content


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("g.csv", "a,b\nb,c\nc,a\na,c\n"),
        ("g.csv", "Receiver;Sender\nb;a\nc;b\na;c\nc;a\n"),
        ("g.csv", ",source,target,weight\n0,a,b,2\n1,b,c,1\n2,c,a,7\n3,a,c,5\n4,b,a,0\n"),
        ("g.csv", ",c,a,b\na,1,0,1\nb,1,0,0\nc,0,1,0\n"),
        ("g.csv", ",to a,to b,to c\na,0,1,1\nb,0,0,1\nc,1,0,0\n"),
        ("g.txt", "0 1 1\n0 0 1\n1 0 0\n"),
        ("g.txt", "0 1 5\n0 2 5\n1 2 3\n2 0 4\n"),
        ("g.adjlist", "a b c\nb c\nc a\n"),
        ("g.graphml", "".join(nx.generate_graphml(GRAPH))),
        ("g.json", json.dumps(nx.node_link_data(GRAPH, edges="edges"))),
    ],
)
def test_every_form_gives_the_same_shares(read, name, content):
    topology = read(content, name)
    np.testing.assert_allclose(topology.matrix().toarray(), SHARES)
    assert topology.notes[0].startswith("Of 4 links, 2 have no way back.")
    restored = from_text(to_text(topology))
    assert restored.directed and restored.equals(topology) and restored.notes == topology.notes


def test_an_undirected_graph_leads_both_ways(read):
    mixing_matrix = "0.75,0.25,0\n0.25,0.25,0.5\n0,0.5,0.5\n"
    for topology in (read("".join(nx.generate_graphml(nx.path_graph(3))), "g.graphml"), read(mixing_matrix)):
        np.testing.assert_allclose(topology.matrix().toarray(), np.array([[3, 2, 0], [3, 2, 3], [0, 2, 3]]) / 6)
        assert topology.notes[0] == "Every link leads both ways."


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\nb,c\n", "not strongly connected: no path leads from node 'c' to node 'a'"),
        ("a,b\nb,a\nc,a\n", "no path leads from node 'a' to node 'c'"),
        ("a,b\nb,a\nb,c\nc,d\nd,c\n", "no path leads from node 'c' to node 'a'"),
        ("0.5,0,0.5\n0.5,0.5,0\n0,0.5,0.5\n", "what its node sends or what it receives. Write only 0 and 1"),
        (",KYI,OSL,LIM\nOslo,1,0,1\nLima,1,0,0\nKyiv,0,1,0\n", "'KYI' may or may not be node 'Oslo'"),
        ("0 1 3\n1 2\n2 3\n3 0 2\n", "each row lists a node's neighbours"),
        ("Source,Target,Type\na,b,Undirected\nb,c,Undirected\nc,a,Undirected\n", "Line 2.*marked as Undirected"),
    ],
)
def test_a_graph_that_push_sum_cannot_use_is_refused(read, content, message):
    with pytest.raises(TopologyError, match=message):
        read(content)


def test_a_starved_node_is_named():
    # Each node of the chain passes on a third of its mass, and returns a third to the first.
    chain = nx.DiGraph([edge for node in range(7) for edge in ((node, node + 1), (node + 1, 0))])
    assert from_graph(chain, directed=True).notes[1].startswith("Node '7' hears so little")


@pytest.mark.parametrize("size", [5, 1200])
def test_lambda_of_a_one_way_ring(size):
    ring = from_graph(nx.cycle_graph(size, nx.DiGraph), directed=True)
    assert ring.spectral_gap == pytest.approx(1 - np.cos(np.pi / size), rel=1e-4)


def test_gossip_takes_no_directed_graph():
    with pytest.raises(TopologyError, match=r"not symmetric.*push-sum"):
        from_graph(GRAPH)
    with pytest.raises(ValueError, match="only push-sum"):
        Gossip(from_graph(GRAPH, directed=True))


def test_a_refusal_names_two_nodes_without_a_path():
    for seed in range(40):
        graph = nx.gnp_random_graph(random.Random(seed).randint(2, 9), 0.3, seed, directed=True)
        if nx.is_strongly_connected(graph):
            assert links_of(from_graph(graph, directed=True)) == {(str(u), str(v)) for u, v in graph.edges}
            continue
        with pytest.raises(TopologyError) as refusal:
            from_graph(graph, directed=True)
        assert not nx.has_path(graph, *map(int, str(refusal.value).split("'")[1:4:2]))
