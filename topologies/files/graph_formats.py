"""GraphML and node-link JSON, which networkx reads."""

import json
import re
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING
from xml.etree.ElementTree import ParseError

from ..checks import TopologyError
from ..topology import Topology
from ..weights import from_graph
from .cells import node_keys
from .request import Request

if TYPE_CHECKING:
    import networkx as nx

_STOCK_ID = re.compile(r"n?\d+")


def from_graphml(content: bytes, request: Request) -> Topology:
    import networkx as nx

    reader = nx.readwrite.GraphMLReader()
    try:
        graphs = list(reader(string=content.replace(b"<graphml>", f'<graphml xmlns="{reader.NS_GRAPHML}">'.encode())))
    except (ParseError, nx.NetworkXError, ValueError, LookupError) as error:
        raise TopologyError(f"The file is not valid GraphML ({error}). Export it again.") from None
    if len(graphs) != 1:
        raise TopologyError(f"The file holds {len(graphs)} graphs in GraphML. It must hold one.")
    if listed := len(reader.xml.findall(".//{*}node")):
        _check_listed(graphs[0], listed)
    return _from_labelled(graphs[0], request)


def from_json(text: str, request: Request) -> Topology:
    import networkx as nx

    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TopologyError(f"The file is not valid JSON ({error}).") from None
    try:
        if content.get("links") and content.get("edges"):
            raise TopologyError('The file has both "links" and "edges". Keep one.')
        edges = "links" if "links" in content and not content.get("edges") else "edges"
        graph = nx.node_link_graph(content, multigraph=False, edges=edges)
        repeated = [
            node for node, times in Counter(repr(node.get("id")) for node in content["nodes"]).items() if times > 1
        ]
    except TopologyError:
        raise
    except (nx.NetworkXError, ValueError, TypeError, LookupError, AttributeError):
        raise TopologyError(
            'The file is not node-link JSON. Write {"nodes": [{"id": 0}, ...], "edges": [{"source": 0, "target": 1}, '
            "...]}, as networkx.node_link_data does."
        ) from None
    if repeated and repeated != ["None"]:
        raise TopologyError(f"Node {repeated[0]} is listed more than once. Give each node an id of its own.")
    _check_listed(graph, len(content["nodes"]))
    return _from_labelled(graph, request)


def _check_listed(graph: "nx.Graph", listed: int) -> None:
    """Refuse the node that networkx adds for a misspelt end of an edge, after the listed ones."""
    if unlisted := list(graph)[listed:]:
        raise TopologyError(f"An edge names node {unlisted[0]!r}, which the file does not list. Add it, or mend it.")


def _from_labelled(graph: "nx.Graph", request: Request) -> Topology:
    import networkx as nx

    node_of = node_keys(map(str, graph))
    keyed = nx.relabel_nodes(graph, lambda node: node_of[str(node)])
    if len(keyed) < len(graph):
        node = Counter(node_of[str(node)] for node in graph).most_common(1)[0][0]
        raise TopologyError(f"Node {node!r} is listed in two spellings. Give each node an id of its own.")
    topology = from_graph(keyed, name=request.name, directed=request.directed)
    # igraph, Gephi and D3 number the nodes, and keep the names that people gave in an attribute.
    for attribute in ("name", "label") if all(map(_STOCK_ID.fullmatch, topology.node_names)) else ():
        given = {str(node): str(value).strip() for node, value in nx.get_node_attributes(keyed, attribute).items()}
        names = tuple(given.get(node, "") for node in topology.node_names)
        if all(names) and len(set(names)) == len(names) and names != topology.node_names:
            return replace(topology, node_names=names).with_notes(f"Nodes are named by their {attribute!r} attribute.")
    return topology
