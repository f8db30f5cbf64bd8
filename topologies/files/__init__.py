"""Topologies from files: edge lists, matrices, adjacency lists, GraphML and node-link JSON."""

from pathlib import Path

import numpy as np

from fedflower.base.tables import Row, TableError, table_text
from fedflower.base.text import first_few

from ..checks import MAX_EDGES, TopologyError
from ..topology import Topology
from .edge_lists import EdgeList
from .edge_readings import from_unnamed_columns
from .graph_formats import from_graphml, from_json
from .request import Request
from .rows import check_length
from .text_files import from_adjacency_text, from_table_text

MAX_FILE_BYTES = 64 * 2**20


def read_topology(path: str | Path, num_clients: int | None = None, *, directed: bool = False) -> Topology:
    """Read a graph file, which must have `num_clients` nodes if that is given. Messages start with the path.

    With `directed`, as for push-sum, an edge leads from its source to its target, and from a row to a column.
    """
    file = Path(path).expanduser()
    try:
        topology = _read(file, Request(file.name, directed))
        if num_clients not in (None, topology.num_clients):
            names = topology.node_names
            raise TopologyError(
                f"The graph has {len(names)} nodes, from {names[0]!r} to {names[-1]!r}, but there are {num_clients} "
                f"clients. Use {len(names)} clients, or give the graph a node per client."
            )
    except OSError as error:
        raise TopologyError(f"{file}: The file cannot be read ({error.strerror}).") from None
    except (TopologyError, TableError) as error:
        raise TopologyError(f"{file}: {error}") from None
    return topology


def _read(file: Path, request: Request) -> Topology:
    suffix = file.suffix.lower()
    if not file.is_file():
        raise TopologyError("There is no such file.")
    if suffix == ".npy":
        return _from_npy(file, request)
    if file.stat().st_size > MAX_FILE_BYTES:
        raise TopologyError(
            f"The file exceeds the limit of {MAX_FILE_BYTES // 2**20} MiB. Save it as a plain edge list or as NPY, "
            f"with at most {MAX_EDGES:,} edges."
        )
    content = file.read_bytes()
    if suffix in (".graphml", ".xml"):
        return from_graphml(content, request)
    decoded = table_text(content)
    read = {".json": from_json, ".adjlist": from_adjacency_text}.get(suffix, from_table_text)
    topology = read(decoded.text, request)
    if decoded.is_unicode:
        return topology
    names = first_few((repr(name) for name in topology.node_names if not name.isascii()), 5)
    remedy = f", which gives the nodes {names}. If they are garbled, save it as UTF-8" if names else ""
    return topology.with_notes(f"The file is read as {decoded.encoding}{remedy}.")


def _from_npy(file: Path, request: Request) -> Topology:
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError):
        array = None
    if not isinstance(array, np.ndarray):
        raise TopologyError("The file is not a plain NPY array. Write it with numpy.save, from an array of numbers.")
    if array.ndim == 2 and array.shape[1] == 2 and (len(array) != 2 or (array.dtype.kind in "iu" and array.max() > 1)):
        check_length(len(array))
        rows = [Row(line, [str(node) for node in edge]) for line, edge in enumerate(array.tolist(), start=1)]
        return from_unnamed_columns(rows, request) if array.dtype.kind == "U" else EdgeList(rows).topology(request)
    return request.from_matrix(array)
