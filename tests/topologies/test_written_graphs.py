"""Random graphs, written through pandas, networkx and the csv module, come back equal or are refused."""

import csv
import json
import random

import networkx as nx
import pytest

from fedflower.topologies import TopologyError, read_topology
from tests.support.graphs import links_of

NAMES = ["Oslo", "New York", "Zürich", "#D", "%E", "A, x", 'the "hub"', "St. Paul", "site 7", "Київ", "East End", "b"]
HEADERS = [("source", "target"), ("from", "to"), ("node1", "node2"), ("u", "v"), ("Site A", "Site B"), (0, 1)]


def random_graph(rng):
    size = rng.randint(3, 12)
    shape = rng.choice([nx.path_graph, nx.cycle_graph, nx.complete_graph, lambda size: nx.star_graph(size - 1), None])
    graph = shape(size) if shape else nx.random_labeled_tree(size, seed=rng)
    if not shape:
        graph.add_edges_from(rng.sample(range(size), 2) for _ in range(rng.randint(0, size)))
    plain = [f"site{node}" for node in range(size)]
    names = rng.choice(
        [range(size), range(1, size + 1), rng.sample(range(100, 999), size), plain, rng.sample(NAMES, size)]
    )
    graph = nx.relabel_nodes(graph, dict(enumerate(names)))
    if rng.random() < 0.5:
        graph = nx.Graph(rng.sample(list(graph.edges), len(graph.edges)))
    if weight := rng.choice([None, None, lambda: 1, lambda: rng.randint(1, 9), lambda: round(rng.uniform(1, 9), 2)]):
        nx.set_edge_attributes(graph, {edge: weight() for edge in graph.edges}, "weight")
    return graph


def random_directed_graph(rng):
    """Some links lose their way back, which may or may not leave it strongly connected."""
    graph = random_graph(rng).to_directed()
    for edge in rng.sample(list(graph.edges), len(graph.edges) // 2):
        if graph.has_edge(*edge[::-1]) and (
            rng.random() < 0.05 or len(list(nx.edge_disjoint_paths(graph, *edge, cutoff=2))) > 1
        ):
            graph.remove_edge(*edge)
    return graph


def csv_options(rng):
    separator = rng.choice(",,;\t |")
    return {
        "sep": separator,
        "decimal": rng.choice(".,") if separator == ";" else ".",
        "index": rng.random() < 0.5,
        "header": rng.random() < 0.7,
        "index_label": rng.choice([None, None, None, "id", False]),
        "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
        "encoding": rng.choice(["utf-8", "utf-8-sig", "utf-16"]),
        "lineterminator": rng.choice(["\n", "\r\n"]),
    }


def pandas_edges(graph, file, rng):
    ends, options = rng.choice(HEADERS), csv_options(rng)
    frame = nx.to_pandas_edgelist(graph).rename(columns=dict(zip(("source", "target"), ends, strict=True)))
    if ends == (0, 1) and options["header"] and not (options["index"] and options["index_label"] is None):
        options["header"] = False  # `0,1` above numbered nodes is, byte for byte, an edge
    (frame.sample(frac=1, random_state=0) if rng.random() < 0.2 else frame).to_csv(file, **options)


def pandas_matrix(graph, file, rng):
    options = csv_options(rng)
    options["header"] |= not options["index"]
    nx.to_pandas_adjacency(graph, weight=None, dtype=rng.choice([int, float, bool])).to_csv(file, **options)


def pandas_stacked_matrix(graph, file, rng):
    stacked = nx.to_pandas_adjacency(graph, weight=None, dtype=int).rename_axis(index="from", columns="to").stack()
    stacked.rename(rng.choice(["weight", "connected", "value", None])).to_csv(file, header=rng.random() < 0.8)


def networkx_edges(graph, file, rng):
    has_spaces = any(" " in str(node) or '"' in str(node) for node in graph)
    data = rng.choice([True, False, ["weight"]])
    nx.write_edgelist(graph, file, data=data, delimiter=rng.choice("\t;" if has_spaces else " ,\t"))


def networkx_formats(graph, file, rng):
    file = file.with_suffix(rng.choice([".graphml", ".json", ".adjlist"]))
    if file.suffix == ".json":
        file.write_text(json.dumps(nx.node_link_data(graph, edges=rng.choice(["edges", "links"]))))
    elif file.suffix == ".graphml":
        nx.write_graphml(graph, file)
    else:
        nx.write_adjlist(graph, file, delimiter="\t" if any(" " in str(node) for node in graph) else " ")
    return file


def networkx_adjacency_as_text(graph, file, rng):
    rng.choice([nx.write_adjlist, nx.write_multiline_adjlist])(graph, file, delimiter="\t")


def csv_module(graph, file, rng):
    with file.open("w", newline=rng.choice(["", "\r\n"]), encoding="utf-8") as opened:
        writer = csv.writer(opened, rng.choice(["excel", "excel-tab", "unix"]))
        rows = [[*edge, *data.values()] for *edge, data in graph.edges(data=True)]
        both_ways = rng.random() < 0.2 and not graph.is_directed()
        rows += [[target, source, *rest] for source, target, *rest in rows] if both_ways else []
        above = [[], [], [len(graph)], [len(graph), len(rows)], ["source", "target", "weight"][: len(rows[0])]]
        writer.writerows([rng.choice(above), *rows])


@pytest.mark.parametrize(
    ("write", "least_share_read"),
    [
        (pandas_edges, 0.7),
        (pandas_matrix, 0.9),
        (pandas_stacked_matrix, 0.4),
        (networkx_edges, 0.85),
        (networkx_formats, 0.9),
        (networkx_adjacency_as_text, 0),
        (csv_module, 0.85),
    ],
)
@pytest.mark.parametrize(("make", "trials"), [(random_graph, 100), (random_directed_graph, 40)])
def test_a_written_graph_comes_back_equal_or_is_refused(tmp_path, write, least_share_read, make, trials):
    read = usable = 0
    for seed in range(trials):
        graph = make(rng := random.Random(seed))
        usable += nx.is_strongly_connected(links := graph.to_directed())
        file = write(graph, tmp_path / "graph.csv", rng) or tmp_path / "graph.csv"
        try:
            topology = read_topology(file, directed=graph.is_directed())
        except TopologyError:
            continue
        read += 1
        assert links_of(topology) == {tuple(map(str, link)) for link in links.edges}, f"seed {seed}"
    assert read >= least_share_read * usable
