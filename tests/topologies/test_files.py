"""Graph files as people and their programs save them."""

import json
from contextlib import suppress

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedflower.topologies import TopologyError, read_topology

# A triangle 0-1-2 with a tail 2-3, and its Metropolis-Hastings weights.
GRAPH = nx.Graph([(0, 1), (1, 2), (0, 2), (2, 3)])
WEIGHTS = np.array([[5, 4, 3, 0], [4, 5, 3, 0], [3, 3, 3, 3], [0, 0, 3, 9]]) / 12
GIVEN = [[0.75, 0.25, 0], [0.25, 0.25, 0.5], [0, 0.5, 0.5]]


@pytest.fixture
def read(tmp_path):
    def read_content(content, name="my graph é.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_topology(tmp_path / name, **options)

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        "0,1\n1,2\n0,2\n2,3",
        "4 3\n2   1\n2 3\n1 3\n3 1\n",
        "# links\n0\t1\r1\t2\r0\t2\r2\t3\r",
        "\ufeffOur sites;\r\n;\r\nFrom;To\r\n1,0;2,0\r\n\r\n2;3\r\n1;3\r\n3;4\r\n;\r\n",
        "sep=;\n;Absender;Empfänger;\n;0;1;\n;1;2;\n;0;2;\n;2;3;\n".encode("cp1252"),
        "source\ttarget\n0\t1\n1\t2\n0\t2\n2\t3\n".encode("utf-16"),
        "```\nnode1,node2\na,b\nb,c\na,c\nc,d\n```\n",
        "node1,node2\nnode2,node9\nnode1,node9\nnode9,node10\n",
        'id,Target,Source,note\n1,"A, x",B,\n2,B,C,slow\n3,"A, x",C,\n4,C,D,\n',
        "0,1,1\n1,2,1\n0,2,1\n2,3,1\n0,3,0\n",
        "101,205\n205,300\n101,300\n300,1000\n",
        "0,1,1,0\n1,0,1,0\n1,1,0,1\n0,0,1,0\n",
        "Who talks to whom\n1 1 1 0\n1 1 1 0\n1 1 1 1\n0 0 1 1\n",
        ",1,1,\n1,,1,\n1,1,,1\n,,1,\n",
        "Links;;;;\r\n;a;b;c;d\r\na;;1;1;\r\nb;1;;1;\r\n;;;;\r\nc;1;1;;1\r\nd;;;1;\r\n",
        "site,d,c,b,a\na,0,1,1,0\nb,0,1,0,1\nc,1,0,1,1\nd,0,1,0,0\n",
        "a b c d\na 0 1 1 0\nb 1 0 1 0\nc 1 1 0 1\nd 0 0 1 0\n",
        "5/12,1/3,25%,0\n1/3,5/12,25%,0\n.25,.25,.25,.25\n0,0,2.5E-1,0.75\n",
    ],
)
def test_every_spelling_gives_the_same_graph(read, content):
    np.testing.assert_allclose(read(content, num_clients=4).matrix().toarray(), WEIGHTS)


@pytest.mark.parametrize("names", [None, [1, 2, 3], ["Oslo", "Zürich", "New York"]])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(("separator", "decimal"), [(",", "."), (";", ","), ("\t", ","), (",", ",")])
def test_a_mixing_matrix_is_used_as_given(read, names, header, index, separator, decimal):
    text = pd.DataFrame(GIVEN, names, names).to_csv(sep=separator, decimal=decimal, header=header, index=index)
    topology = read(text)
    assert topology.matrix().toarray().tolist() == GIVEN
    assert topology.node_names == tuple(map(str, names if names and (header or index) else range(3)))


def test_an_edge_list_can_hold_a_mixing_matrix(read):
    assert read("a,a,0.75\na,b,0.25\nb,b,0.25\nb,c,0.5\nc,c,0.5\n").matrix().toarray().tolist() == GIVEN


def test_rounded_weights_are_made_to_sum_to_one(read):
    topology = read("0,67 0,33 0\n0,33 0,33 0,33\n0 0,33 0,67\n")
    np.testing.assert_allclose(topology.matrix().toarray()[1], [0.33, 0.34, 0.33])
    assert "rounded" in topology.notes[0]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("g.npy", lambda file: np.save(file, WEIGHTS)),
        ("g.npy", lambda file: np.save(file, nx.to_numpy_array(GRAPH, dtype=bool))),
        ("g.npy", lambda file: np.save(file, nx.to_numpy_array(GRAPH, dtype=np.float16))),
        ("g.npy", lambda file: np.save(file, np.array(GRAPH.edges))),
        ("g.txt", lambda file: np.savetxt(file, WEIGHTS)),
        ("g.txt", lambda file: np.savetxt(file, np.array(GRAPH.edges))),
        ("g.edges", lambda file: nx.write_edgelist(GRAPH, file)),
        ("g.GraphML", lambda file: nx.write_graphml(nx.Graph([(3, 2), *GRAPH.edges]), file)),
        ("g.json", lambda file: file.write_text(json.dumps(nx.node_link_data(GRAPH, edges="edges")))),
        ("g.json", lambda file: file.write_text(json.dumps(nx.node_link_data(GRAPH, edges="links")), "utf-8-sig")),
    ],
)
def test_files_from_numpy_and_networkx(tmp_path, name, write):
    write(tmp_path / name)
    np.testing.assert_allclose(read_topology(tmp_path / name).matrix().toarray(), WEIGHTS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("source,target\n", "no edges"),
        (b"PK\x03\x04\0\0", "save it as CSV"),
        ("a\nb\n", "one column"),
        ("0,1\n1\n1,2\n", "Line 2"),
        ("0,1\n1,2,3\n2,3\n", "Line 2"),
        ("1,2\n2,4\n", "node 3 has no edge"),
        ("a,b\nb,c\nx,y\n", "disconnected.*'x'"),
        ("Absender,Empfänger\na,b\nb,c\n", "If line 1 is a header"),
        ("Oslo,Lima\nlima,Kyiv\n", "'Lima' and 'lima'"),
        ("Oslo,Lima\nLima.,Oslo\n", r"'Lima' and 'Lima\.'"),
        ("#N/A,a\na,b\n", "Line 1 has '#N/A'"),
        ("1,2\n2,3\nabout 3,1\n", "Line 3 has 'about 3'"),
        ("a,b,2\nb,a,3\n", "Line 2.*second weight"),
        ("a,b,c\nb,c,a\nc,a,b\n", "weight"),
        ("0,1,1\n0,0,1\n1,1,0\n", "not symmetric: node '0'.*'1'.*line 1"),
        ("0,1,1\n1,0,1\n1,1,0\n1,1,1\n", "4 rows of 3"),
        ("0,2,1\n2,0,1\n1,1,0\n", "sums to 3"),
        ("0,1,1,0\n1,0,1\n1,1,0,1\n0,0,1,0\n", "Line 2 has 3 cells"),
        ("0,1,1,0\n1,0,n/a,0\n1,1,0,1\n0,0,1,0\n", "Line 2, column 3"),
        (",a,b,x\na,0,1,1\nb,1,0,1\nc,1,1,0\n", "'c' has a row but no column"),
    ],
)
def test_doubtful_tables_are_refused_with_the_place(read, content, message):
    with pytest.raises(TopologyError, match=rf"my graph é\.csv: .*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.json", "{", "not valid JSON"),
        ("g.json", "[1]", "not node-link"),
        ("g.json", '{"nodes": [{"id": "a"}], "edges": [{"source": "a", "target": "b"}]}', "node 'b'"),
        ("g.graphml", "<graphml", "not valid GraphML"),
        ("g.npy", "0,1", "not a plain NPY"),
    ],
)
def test_damaged_files_are_refused(read, name, content, message):
    with pytest.raises(TopologyError, match=message):
        read(content, name)


def test_pickled_arrays_are_not_loaded(tmp_path):
    np.save(tmp_path / "g.npy", np.array([[{}, {}], [{}, {}]]), allow_pickle=True)
    with pytest.raises(TopologyError, match="not a plain NPY"):
        read_topology(tmp_path / "g.npy")


def test_the_size_must_match_the_fleet(read):
    with pytest.raises(TopologyError, match=r"3 nodes, from '1' to '3'.* 5 clients"):
        read("1,2\n2,3\n", num_clients=5)


@settings(
    derandomize=True,
    deadline=None,
    max_examples=300,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.lists(st.sampled_from(["", "0", "1", "2", "0.5", "a", "b", "from", "to", '"']), max_size=5)))
def test_any_table_gives_a_mixing_matrix_or_a_message(read, rows):
    with suppress(TopologyError):
        np.testing.assert_allclose(read("\n".join(map(",".join, rows))).matrix().sum(axis=1), 1)
