"""Graphs in text files: edge lists, matrices and adjacency lists."""

import re
import unicodedata
from collections.abc import Sequence

from fedflower.base.headers import find_header
from fedflower.base.tables import Row, choose_delimiter, split_rows

from ..checks import TopologyError
from ..topology import Topology
from .edge_lists import EdgeList
from .edge_readings import from_named_columns, from_unnamed_columns, names_ends, words_above_numbers
from .matrix_tables import from_matrix_table, looks_like_matrix
from .request import Request
from .rows import check_length, is_title, shown, stated_count, usual_width, without_comments, without_margins
from .titles import names_index, names_weight

_NETWORKX_ATTRIBUTES = re.compile(r"""(?<=[^\n"])"?\{(?:'.*)?\}"?[ \t]*$""", re.MULTILINE)
_NETWORKX_WEIGHT = re.compile(r"'weight': (?:np\.\w+\()?([^,)}]+)")
_TITLE_ROWS = 10


def from_table_text(text: str, request: Request) -> Topology:
    """Read an edge list or a matrix. Notes say what became of each row that is neither a header nor in the graph."""
    check_length(text.count("\n"))
    text, has_attributes = _with_plain_weights(text)
    rows, notes = _rows(text, choose_delimiter(text))
    if found := find_header(rows, lambda row: names_ends(row, rows), within=_TITLE_ROWS):
        above, table = found.above, [found.header, *found.body]
    else:
        start = _first_row_of_table(rows)
        above, table = rows[:start], rows[start:]
    topology = _from_table(above, table, bool(found), has_attributes, request)
    return topology.with_notes(*notes, *_account_for(above, len(table), topology))


def from_adjacency_text(text: str, request: Request) -> Topology:
    """Read a node and its neighbours from each row, as networkx.write_adjlist writes them."""
    delimiter = choose_delimiter(text, lambda row: not (row.has_comment_mark or "\t" in "".join(row.cells)))
    check_length(text.count("\n"))
    rows, notes = _rows(text, delimiter)
    check_length(sum(len(row.cells) - row.cells.count("") for row in rows))
    # As a loop, a node with no neighbours of its own is still a node.
    edges = [row._replace(cells=[row.cells[0], cell]) for row in rows for cell in row.cells[1:] or row.cells if cell]
    return EdgeList(edges).topology(request).with_notes(*notes)


def _with_plain_weights(text: str) -> tuple[str, bool]:
    """Replace the dict with which networkx.write_edgelist ends each line by its weight, and say if there was any."""

    def weight(attributes: re.Match[str]) -> str:
        return match[1] if (match := _NETWORKX_WEIGHT.search(attributes[0])) else "1"

    text, count = _NETWORKX_ATTRIBUTES.subn(weight, text) if "}" in text else (text, 0)
    return text, count > 0


def _rows(text: str, delimiter: str) -> tuple[list[Row], list[str]]:
    text = unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\xa0", " ")
    rows, notes = without_comments(list(split_rows(text, delimiter)))
    return without_margins(rows), notes


def _first_row_of_table(rows: Sequence[Row]) -> int:
    for position, row in enumerate(rows):
        if not (is_title(row) or stated_count(row)):
            return position
    raise TopologyError(
        f"Line {rows[0].line} has one column. Separate nodes or weights by commas, semicolons, tabs or spaces."
    )


def _from_table(
    above: Sequence[Row], rows: list[Row], has_header: bool, has_attributes: bool, request: Request
) -> Topology:
    width = usual_width(rows)
    if has_attributes and width < 3:
        raise TopologyError("Some lines have one node and a dict. Write the graph with networkx.write_edgelist.")
    is_matrix = not (has_header or has_attributes) and looks_like_matrix(rows)
    if is_matrix or len(rows) <= width + 1:
        try:
            # Read as edges, the weights of a valid matrix would name no nodes but 0 and 1.
            if (topology := from_matrix_table(rows, request)).num_clients > 2 or is_matrix:
                return topology
        except TopologyError:
            if is_matrix and (edges := _edges_under_any_header(rows, request)):
                return edges
            if is_matrix:
                raise
    if has_header:
        return from_named_columns(rows[0], rows[1:], request)
    topology = from_unnamed_columns(rows, request, third_is_weight=has_attributes and width == 3)
    _check_no_half_edge(above, topology)
    return topology


def _check_no_half_edge(above: Sequence[Row], topology: Topology) -> None:
    """Refuse a node that stands alone right above the edges, unless all nodes are listed so."""
    lone, nodes = ["".join(row.cells) for row in above if is_title(row)], set(topology.node_names)
    if above and "".join(above[-1].cells) in nodes.intersection(lone) and not nodes <= set(lone):
        raise TopologyError(f"{shown(above[-1])} is either a title or half an edge. Remove it, or add the other end.")


def _edges_under_any_header(rows: list[Row], request: Request) -> Topology | None:
    """The graph in a table of row numbers, two ends and a weight, which is as wide as a small matrix."""
    titles = rows[0].cells
    has_edge_shape = sum(not names_index(title) for title in titles) <= 3 and len(rows) != len(titles)
    if words_above_numbers(rows) == 1 and (has_edge_shape or any(map(names_weight, titles))):
        topology = from_unnamed_columns(rows, request)
        return topology if topology.num_clients > 2 else None
    return None


def _account_for(above: Sequence[Row], table_rows: int, topology: Topology) -> list[str]:
    """Check the rows above the table, and say what they are taken for."""
    notes, nodes_are_counted = [], False
    for row in above:
        if (
            len(row.cells) > 1
            and set(row.cells[:2]) <= set(topology.node_names)
            and not _counts(row, topology, table_rows)
        ):
            raise TopologyError(f"{shown(row)} is either a title or an edge. Remove it, or move it below the header.")
        if (count := stated_count(row)) is None:
            # A lone name might also be half an edge, so say what became of it.
            notes.append(f"Line {row.line} ({' '.join(row.cells).strip()[:60]!r}) is read as a title.")
        elif count == topology.num_clients and not nodes_are_counted:
            nodes_are_counted = True
            notes.append(f"Line {row.line} is read as the number of nodes.")
        elif nodes_are_counted and count in (table_rows, table_rows - 1):
            notes.append(f"Line {row.line} is read as the number of edges.")
        else:
            raise TopologyError(
                f"Line {row.line} holds {count} alone, but the rows below it name {topology.num_clients} nodes. "
                "If it is the number of nodes, give each an edge; if it is not, remove the line."
            )
    return notes


def _counts(row: Row, topology: Topology, table_rows: int) -> bool:
    return row.cells[:2] == [str(topology.num_clients), str(table_rows - 1)]
