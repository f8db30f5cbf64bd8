"""A file with one meaning is read as meant, and a file with two is refused with both."""

import json

import networkx as nx
import numpy as np
import pytest

from fedflower.topologies import TopologyError, checks, read_topology
from fedflower.topologies.files import rows
from tests.support.graphs import edges_of


@pytest.fixture
def read(tmp_path):
    def read_content(content, name="graph.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_topology(tmp_path / name)

    return read_content


def edges(written):
    return {frozenset(edge.split("-")) for edge in written.split()}


SIX_NODES = "0-1 1-2 2-3 3-4 4-5 5-0 0-3 1-4"
INDEXED = "".join(f"{row},{edge.replace('-', ',')}\n" for row, edge in enumerate(SIX_NODES.split()))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        *((header + INDEXED, SIX_NODES) for header in (",node1,node2\n", ",0,1\n", "Unnamed: 0,u,v\n", "id,u,v\n")),
        ("#,source,target\n" + INDEXED, SIX_NODES),
        (",Unnamed: 0,u,v\n0,7,a,b\n1,9,b,c\n2,4,c,d\n3,5,d,e\n", "a-b b-c c-d d-e"),
        (",node1,node2\n0,node0,node3\n1,node3,node1\n2,node3,node2\n", "node0-node3 node3-node1 node3-node2"),
        ('"from" "to"\n"1" 1 2\n"2" 1 3\n"3" 3 4\n', "1-2 1-3 3-4"),
        ("0,a,b\n1,b,c\n2,c,d\n", "a-b b-c c-d"),
        (",u,v,weight\n0,0,1,0.5\n1,1,2,2.5\n2,2,3,0\n3,3,0,4\n", "0-1 1-2 3-0"),
        ("start,end,from,to\n1,2,a,b\n2,3,a,c\n3,4,a,d\n", "a-b a-c a-d"),
        ("source_port,target_port,source,target\n1,2,a,b\n2,3,a,c\n3,4,a,d\n", "a-b a-c a-d"),
        ("source,from,to\nsurvey,a,b\nmap,b,c\n", "a-b b-c"),
        ("source,target\nsource,a\na,sink\n", "source-a a-sink"),
        ("node1,node2,node3\n0,1,1\n1,0,0\n1,0,0\n", "node1-node2 node1-node3"),
        (",a,b,c\n0,0,1,1\n1,1,0,0\n2,1,0,0\n", "a-b a-c"),
        ("# a b c\n0 1 1\n1 0 0\n1 0 0\n", "a-b a-c"),
        ("a,0.5,0.5\nb,0.5,0.5\n", "a-b"),
        # Only some columns are weights.
        ("u,v,weight\na,b,2\nb,c,3\na,c,0\n", "a-b b-c"),
        ("from,to,connected\na,b,1\nb,c,1\na,c,0\n", "a-b b-c"),
        ("from,to,connected\na,b,yes\nb,c,Yes\na,c,no\n", "a-b b-c"),
        ("from,to,weight,connected\na,b,5,1\nb,c,7,1\na,c,9,0\n", "a-b b-c"),
        ("from,to,weight,active\na,b,5,1\nb,c,7,1\na,c,0,0\n", "a-b b-c"),
        ("from,to,link\na,b,fibre\nb,c,radio\na,c,fibre\n", "a-b b-c a-c"),
        ("from,to,weight\na,b,2\nb,c,\n", "a-b b-c"),
        ("a,b,0.33\nb,c,0.33\nc,d,0.33\nd,a,0.33\n", "a-b b-c c-d d-a"),
        ("a,b,0.9\nb,c,0.7\n", "a-b b-c"),
        ("a\nb\nc\na,b\nb,c\nc,a\nb,a\n", "a-b b-c c-a"),
        ("source,target,latency\na,b,0\nb,c,3\nc,d,1\nd,a,2\n", "a-b b-c c-d d-a"),
        ("source,target,key\na,b,0\na,b,1\nb,c,0\nc,a,0\n", "a-b b-c c-a"),
        ("0,1,1\n1,2,1\n2,3,1\n3,0,1\n", "0-1 1-2 2-3 3-0"),
        ("1,2,5\n2,3,5\n3,4,5\n", "1-2 2-3 3-4"),
        ("1,2,50\n2,3,20\n3,4,20\n", "1-2 2-3 3-4"),
        # Comments, and nodes that look like them.
        ("A,B\nB,#D\n#D,A\n", "A-B B-#D #D-A"),
        ("A,B\nB,%D\n%D,C\n", "A-B B-%D %D-C"),
        ("#a,#b\n#b,#c\n", "#a-#b #b-#c"),
        ('A,B\n"#D",A\n', "A-B #D-A"),
        (",A,#D,B\nA,0,1,1\n#D,1,0,0\nB,1,0,0\n", "A-#D A-B"),
        ("A,B\nB,C\n#C,A\n# D,A\n#no more, as yet\n", "A-B B-C"),
        ("0,1\n1,2\n2,3\n#3,0\n#2,0\n", "0-1 1-2 2-3"),
        ("# weight target source\n5 1 0\n7 2 1\n", "0-1 1-2"),
        # A first line that counts.
        ("4\n0 1\n1 2\n2 3\n", "0-1 1-2 2-3"),
        ("4,\r\nsource,target\r\na,b\r\nb,c\r\nc,d\r\n", "a-b b-c c-d"),
        ("# ring\n4\n3\n1 2\n2 3\n3 4\n", "1-2 2-3 3-4"),
        ("3\n0 1 1\n1 0 0\n1 0 0\n", "0-1 0-2"),
        ("4 4\n0 1\n1 2\n2 3\n3 0\n", "0-1 1-2 2-3 3-0"),
        ("4 3\na b\nb c\nc d\n", "a-b b-c c-d"),
        ("%%MatrixMarket matrix coordinate pattern symmetric\n4 4 3\n2 1\n3 2\n4 3\n", "1-2 2-3 3-4"),
    ],
)
def test_a_file_with_one_meaning_is_read(read, content, expected):
    assert edges_of(read(content)) == edges(expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (INDEXED, "column 1 numbers the rows, and the graph has 6 nodes.*Or the edges are in.*`source` and `target`"),
        ("0,1,2\n1,2,3\n2,3,1\n3,0,2\n", "numbers the rows.*Or the edges are in column 1 and column 2"),
        ("0,0,1\n1,1,2\n0,2,3\n1,3,0\n", "numbers the rows"),
        ("0 1\n0 0 1\n1 1 2\n2 0 2\n3 2 3\n", "line 1 is a header and column 1 numbers the rows"),
        ("0,1,2\n0,2,0.5\n2,1,1.5\n1,3,2.5\n", "line 1 numbers the columns"),
        ("0,4,1\n1,0,2\n2,1,3\n3,2,4\n4,3,0\n", "lists a node's neighbours"),
        ("4 3\n0 1\n1 2\n2 3\n", "counts the nodes and the edges, and the graph has 4 nodes.*5 nodes"),
        ("from_site,to_site,from_rack,to_rack\na,b,x,y\nb,c,x,z\nc,d,x,w\n", "'from_rack'.*'from_site'"),
        ("0,1,0\n1,2,1\n2,3,2\n3,0,3\n0,2,4\n", "Line 1 .* no link if column 3 is a weight.*`weight`"),
        ("u,v,backup\n0,1,0\n1,2,1\n2,3,1\n3,0,1\n0,2,1\n", "no link if column 3 .'backup'. is a weight"),
        ("from,to,x\na,a,0\na,b,1\na,c,0\nb,c,1\n", "no link if column 3 .'x'. is a weight"),
        ("source,target,active\na,b,1\nb,c,1\nc,d,1\nd,a,0\n", "no link if column 3"),
        ("source,target,weight,active\na,b,2,1\nb,c,3,1\nc,a,4,0\n", "no link if column 4"),
        ("source,target,active\na,b,yes\nb,c,yes\nc,a,no\n", "no link if column 3"),
        ("from,to,connected\na,b,x\nb,c,x\na,c,\n", "whether column 3 .'connected'. says which rows are links"),
        ("from,to,connected\na,b,1\nb,c,1\na,c,\n", "Line 4.*may or may not be a link"),
        ("from,to,weight\na,b,2\na,c,\nb,a,2\nb,c,3\nc,a,\nc,b,3\n", "Line 3.*may or may not be a link"),
        ("a,b,0.25\nb,c,0.25\n", "look like a mixing matrix.*'a' sums to 0.25.*edge to itself.*latencies"),
        ("a,a,0.75\na,b,0.25\nb,b,0.85\nb,c,0.5\nc,c,0.5\n", "look like a mixing matrix.*'b' sums to 1.6"),
        ("a,b,0.5\nb,c,0.5\nc,d,0.5\nd,a,0.5\n", "look like a mixing matrix.*eigenvalue is -1"),
        ("from,to,w\na,a,0.75\na,b,0.25\nb,b,0.75\n", "column 3 .'w'. form a mixing matrix"),
        ("source,target,active\n0,1,2,no\n1,4,5,yes\n2,3,4,yes\n3,0,5,yes\n4,2,3,yes\n", "column 1 numbers the rows"),
        ("source,target,connected\na,b,1\nb,c,0\n", "disconnected"),
        ("a,\nb,c\nc,a\nc,d\n", "Line 1.*either a title or half an edge"),
        ("source,target,weight\na,b,1\nb,a,0\nb,c,1\n", "Line 3.*second weight"),
        ("source,target,weight,Edge weight\na,b,1,2\n", "column 3.*or in column 4"),
        ("A,B\nB,C\n#D,A\n", "Line 3.*either a comment or a row of the node '#D'.*quotes.*space"),
        ("0,1\n1,2\n#3,2\n#4,2\n", "either a comment or a row of the node '#3'"),
        ("a,b\nb,c # spare\n", "Line 2 has 'c # spare'"),
        ("0 -> 1\n1 -> 2\n", "Line 1 has '->'"),
        ("a,c\nsource,target\na,b\nb,c\n", "Line 1.*either a title or an edge"),
        ("start,end\nstart,a\na,b\n", "either a header or an edge"),
        ("5\n0 1\n1 2\n2 3\n", "Line 1 holds 5 alone.*4 nodes"),
    ],
)
def test_a_file_with_two_meanings_is_refused(read, content, message):
    with pytest.raises(TopologyError, match=message):
        read(content)


def test_notes_account_for_every_row_and_column(read):
    topology = read("Our sites\n3\nsource,target,weight,owner\na,b,1,x\n#a,c,1,x\nb,c,1,y\nc,a,0,y\n")
    assert topology.notes == (
        "Line 7 is no link, for the 0 in column 3 ('weight').",
        "Not used: column 4 ('owner').",
        "Line 5 is read as a comment.",
        "Line 1 ('Our sites') is read as a title.",
        "Line 2 is read as the number of nodes.",
    )
    assert read("source,target\na,b\nb,c\n").notes == ()


def test_only_a_column_that_is_called_so_is_a_weight(read):
    rows = "a,a,0.75\na,b,0.25\nb,b,0.75\n"
    assert read("from,to,Weight\n" + rows).row(0)[1].tolist() == [0.75, 0.25]
    unweighted = read("from,to,loss\na,b,0.25\n")
    assert unweighted.row(0)[1].tolist() == [0.5, 0.5]
    assert unweighted.notes == ("Not used: column 3 ('loss'). A column of weights must be called `weight`.",)


@pytest.mark.parametrize(
    ("names", "encoding", "said"),
    [
        (["Киев", "Москва", "Самара"], "cp1251", "Windows-1251"),
        (["Genève", "Köln", "Zürich"], "cp1252", "Windows-125"),
        (["Αθήνα", "Λάρισα", "Πάτρα"], "cp1253", "read as"),
    ],
)
def test_an_encoding_other_than_unicode_is_named_with_the_nodes(read, names, encoding, said):
    text = "source;target\n{0};{1}\n{1};{2}\n".format(*names)
    topology = read(text.encode(encoding))
    assert topology.node_names == tuple(names)
    assert all(word in topology.notes[0] for word in (said, *names))
    assert read(text.encode("utf-16")).notes == ()


def test_a_numbered_matrix_gives_each_client_the_node_of_its_number(read):
    topology = read(",2,0,1\n2,0,1,1\n0,1,0,0\n1,1,0,0\n")
    assert (topology.node_names, topology.step_degrees().tolist()) == (("0", "1", "2"), [1, 1, 2])


def test_doubtful_weights_are_refused_in_graphml_too(read):
    graph = nx.Graph([(0, 1, {"weight": 0.25}), (1, 2, {"weight": 0.25})])
    with pytest.raises(TopologyError, match="look like a mixing matrix"):
        read("".join(nx.generate_graphml(graph)), "g.graphml")


def test_an_adjacency_list_is_known_by_its_suffix(read):
    assert edges_of(read("0 4 1\n1 2\n2 3\n3 4\n4\n", "ring.adjlist")) == edges("0-1 1-2 2-3 3-4 4-0")


def test_names_in_an_attribute_replace_stock_ids(read):
    graph = nx.Graph([("n0", "n1"), ("n0", "n2")])
    nx.set_node_attributes(graph, {"n0": "west", "n1": "east", "n2": "north"}, "name")
    d3 = {
        "nodes": [{"name": "west"}, {"name": "east"}, {"name": "north"}],
        "links": [{"source": 0, "target": 1}, {"source": 0, "target": 2}],
    }
    for content, name in (("".join(nx.generate_graphml(graph)), "g.graphml"), (json.dumps(d3), "g.json")):
        assert edges_of(read(content, name)) == edges("west-east west-north")


GRAPHML = '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">{}</graphml>'
PAIR = '<graph edgedefault="undirected"><node id="a"/><node id="b"/><edge source="a" target="b"/>{}</graph>'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.graphml", GRAPHML.format(PAIR.format('<edge source="a" target="bb"/>')), "node 'bb'"),
        ("g.graphml", GRAPHML.format(PAIR.format("") * 2), "2 graphs"),
        ("g.json", '{"nodes": [{"id": 1}, {"id": 1}], "edges": [{"source": 1, "target": 2}]}', "more than once"),
        ("g.json", '{"nodes": [{"id": "1"}, {"id": "01"}], "edges": [{"source": "1", "target": "01"}]}', "spellings"),
    ],
)
def test_graphml_and_json_lose_or_invent_no_node(read, name, content, message):
    with pytest.raises(TopologyError, match=message):
        read(content, name)


def write_table(file, graph, header="", row="{1},{2}\n"):
    file.write_text(header + "".join(row.format(200_000 + at, *edge) for at, edge in enumerate(graph.edges)))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("g.csv", write_table),
        ("g.csv", lambda file, graph: write_table(file, graph, ",source,target,weight\n", "{0},n{1},n{2},1\n")),
        ("g.csv", lambda file, graph: write_table(file, graph, ",u,v\n", "{0},{1},{2}\n")),
        ("g.csv", lambda file, graph: write_table(file, graph, row="{1},{2}\n{2},{1}\n")),
        ("g.edges", lambda file, graph: nx.write_edgelist(graph, file)),
        ("g.adjlist", lambda file, graph: nx.write_adjlist(graph, file)),
        ("g.txt", lambda file, graph: np.savetxt(file, nx.to_numpy_array(graph))),
        ("g.npy", lambda file, graph: np.save(file, np.array(graph.edges))),
        ("g.npy", lambda file, graph: np.save(file, nx.to_numpy_array(graph))),
        ("g.graphml", lambda file, graph: nx.write_graphml(graph, file)),
        ("g.json", lambda file, graph: file.write_text(json.dumps(nx.node_link_data(graph, edges="edges")))),
    ],
)
def test_the_limit_on_edges_holds_in_every_form(tmp_path, monkeypatch, name, write):
    monkeypatch.setattr(checks, "MAX_EDGES", 435)
    write(tmp_path / name, nx.complete_graph(30))
    assert len(edges_of(read_topology(tmp_path / name))) == 435
    write(tmp_path / name, nx.lollipop_graph(30, 1))
    with pytest.raises(TopologyError, match="436 edges, and the limit is 435"):
        read_topology(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("g.csv", write_table),
        ("g.adjlist", lambda file, graph: nx.write_adjlist(graph, file)),
        ("g.npy", lambda file, graph: np.save(file, np.array(graph.edges))),
    ],
)
def test_a_long_list_is_refused_before_its_edges_are_read(tmp_path, monkeypatch, name, write):
    assert rows.MAX_ROWS > 2 * checks.MAX_EDGES + checks.MAX_NODES  # the largest graph, both ways and with loops
    monkeypatch.setattr(rows, "MAX_ROWS", 400)
    monkeypatch.delattr("fedflower.topologies.files.edge_lists.EdgeList.topology")
    write(tmp_path / name, nx.complete_graph(30))
    with pytest.raises(TopologyError, match="the limit is 400"):
        read_topology(tmp_path / name)
