"""Topologies from files: edge lists, matrices, GraphML and node-link JSON."""

import io
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree.ElementTree import ParseError

import numpy as np

from .checks import TopologyError, check_size
from .edge_lists import find_header, from_edge_table, node_keys
from .matrix_tables import from_matrix_table, looks_like_matrix
from .tables import Line, decode, read_table
from .topology import Topology
from .weights import from_graph, from_matrix

if TYPE_CHECKING:
    import networkx as nx

MAX_FILE_BYTES = 64 * 2**20


def read_topology(path: str | Path, num_clients: int | None = None) -> Topology:
    """Read a graph file, which must have `num_clients` nodes if that is given. Messages start with the path."""
    file = Path(path).expanduser()
    try:
        topology = _read(file)
        if num_clients not in (None, topology.num_clients):
            names = topology.node_names
            raise TopologyError(
                f"The graph has {len(names)} nodes, from {names[0]!r} to {names[-1]!r}, but there are {num_clients} "
                f"clients. Use {len(names)} clients, or give the graph a node per client."
            )
    except OSError as error:
        raise TopologyError(f"{file}: The file cannot be read ({error.strerror}).") from None
    except TopologyError as error:
        raise TopologyError(f"{file}: {error}") from None
    return topology


def _read(file: Path) -> Topology:
    suffix = file.suffix.lower()
    if not file.is_file():
        raise TopologyError("There is no such file.")
    if suffix == ".npy":
        return _from_npy(file)
    if file.stat().st_size > MAX_FILE_BYTES:
        raise TopologyError(f"The file exceeds {MAX_FILE_BYTES // 2**20} MiB. Save it as an edge list, or as NPY.")
    content = file.read_bytes()
    if suffix in (".graphml", ".xml"):
        return _from_graphml(content, file.name)
    if suffix == ".json":
        return _from_json(decode(content), file.name)
    return _from_table(read_table(decode(content)), file.name)


def _from_table(lines: list[Line], name: str) -> Topology:
    if header := find_header(lines):
        return from_edge_table(lines, header, name)
    start = next((row for row, line in enumerate(lines) if not _is_title(line)), None)
    if start is None:
        raise TopologyError(
            f"Line {lines[0].number} has one column. Separate nodes or weights by commas, semicolons, tabs or spaces."
        )
    body = lines[start:]
    topology = from_matrix_table(body, name) if looks_like_matrix(body) else from_edge_table(body, None, name)
    # A lone name might also be half an edge, so say what became of it.
    titles = [f"Line {line.number} ({''.join(line.cells)[:60]!r}) is read as a title." for line in lines[:start]]
    return replace(topology, notes=(*topology.notes, *titles))


def _is_title(line: Line) -> bool:
    filled = [cell for cell in line.cells if cell]
    return len(filled) == 1 and any(map(str.isalpha, filled[0]))


def _from_npy(file: Path) -> Topology:
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError):
        array = None
    if not isinstance(array, np.ndarray):
        raise TopologyError("The file is not a plain NPY array. Write it with numpy.save, from an array of numbers.")
    if array.ndim == 2 and array.shape[1] == 2 and (len(array) != 2 or (array.dtype.kind in "iu" and array.max() > 1)):
        check_size(1, len(array) // 2)
        lines = [Line(row, [str(node) for node in edge]) for row, edge in enumerate(array.tolist(), start=1)]
        return from_edge_table(lines, None, file.name)
    return from_matrix(array, name=file.name)


def _from_graphml(content: bytes, name: str) -> Topology:
    import networkx as nx

    try:
        graph = nx.read_graphml(io.BytesIO(content))
    except (ParseError, nx.NetworkXError, ValueError, LookupError) as error:
        raise TopologyError(f"The file is not valid GraphML ({error}). Export it again.") from None
    return _from_labelled(graph, name)


def _from_json(text: str, name: str) -> Topology:
    import networkx as nx

    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TopologyError(f"The file is not valid JSON ({error}).") from None
    try:
        graph = nx.node_link_graph(content, multigraph=False, edges="links" if "links" in content else "edges")
    except (nx.NetworkXError, ValueError, TypeError, LookupError, AttributeError):
        raise TopologyError(
            'The file is not node-link JSON. Write {"nodes": [{"id": 0}, ...], "edges": [{"source": 0, "target": 1}, '
            "...]}, as networkx.node_link_data does."
        ) from None
    if unlisted := list(graph)[len(content["nodes"]) :]:
        raise TopologyError(f'An edge names node {unlisted[0]!r}, which "nodes" does not list. Add it, or mend it.')
    return _from_labelled(graph, name)


def _from_labelled(graph: "nx.Graph", name: str) -> Topology:
    import networkx as nx

    node_of = node_keys(map(str, graph))
    return from_graph(nx.relabel_nodes(graph, lambda node: node_of[str(node)]), name=name)
