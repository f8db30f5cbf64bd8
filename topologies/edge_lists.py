"""Tables with an edge per row."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from .checks import TopologyError, check_size
from .tables import Line, number, whole_number
from .topology import Topology
from .weights import from_graph

_SOURCE_WORDS = {"source", "src", "from", "start", "sender", "origin"}
_TARGET_WORDS = {"target", "dst", "dest", "destination", "to", "end", "receiver"}
_TITLE_ROWS = 10
_MISSING_VALUE = re.compile(r"nan|-?inf|#?n/a|null|none|-+|\?+|#[a-z/0]+[!?]", re.IGNORECASE)


class Header(NamedTuple):
    row: int
    source: int
    target: int
    weight: int | None


def find_header(lines: list[Line]) -> Header | None:
    """The row that names an edge list's columns. Anything above it is a title."""
    for row, line in enumerate(lines[:_TITLE_ROWS]):
        words = [set(re.findall(r"[a-z]+", cell.lower())) for cell in line.cells]
        source, target, weight = (
            next((column for column, found in enumerate(words) if found & wanted), None)
            for wanted in (_SOURCE_WORDS, _TARGET_WORDS, {"weight"})
        )
        others = [other.cells for other in lines if other.cells != line.cells]
        if source is None or target is None or source == target:
            if not _is_numbered_pair(line.cells, others):
                continue
            source, target = 0, 1
        if not any(line.cells[source] in cells or line.cells[target] in cells for cells in others):
            return Header(row, source, target, weight)
    return None


def from_edge_table(lines: list[Line], header: Header | None, name: str) -> Topology:
    """Each edge links both ways. Numbered nodes become clients in rising order, named ones in sorted order."""
    import networkx as nx

    if header:
        _, source, target, weight = header
        lines = [line for line in lines[header.row :] if line.cells != lines[header.row].cells]
    else:
        lines = _without_words_above_numbers(lines)
        source, target, weight = 0, 1, 2
    if not lines:
        raise TopologyError("The file has a header but no edges. Write an edge per line below it.")
    check_size(1, len(lines) // 2)

    usual_width = Counter(len(line.cells) for line in lines).most_common(1)[0][0]
    for line in lines:
        if not (_cell(line, source) and _cell(line, target)) or any(line.cells[usual_width:]):
            raise TopologyError(
                f"Line {line.number} ({' | '.join(line.cells)[:80]}) is not an edge like the others. "
                "Write two nodes on it, or remove it."
            )
    _check_labels([(line.number, line.cells[column]) for line in lines for column in (source, target)])
    node_of = node_keys(line.cells[column] for line in lines for column in (source, target))
    graph = nx.Graph()
    graph.add_nodes_from(sorted(set(node_of.values()), key=_natural_order))
    _check_numbering(list(graph))
    for line in lines:
        ends = node_of[line.cells[source]], node_of[line.cells[target]]
        if (value := _weight(line, weight)) == 0:
            continue
        if graph.has_edge(*ends) and graph.edges[ends]["weight"] != value:
            raise TopologyError(f"Line {line.number} gives the edge {ends[0]} - {ends[1]} a second weight. Keep one.")
        graph.add_edge(*ends, weight=value)
    try:
        return from_graph(graph, name=name)
    except TopologyError as error:
        first_ends = [node_of[lines[0].cells[column]] for column in (source, target)]
        if header or any(isinstance(node, int) or graph.degree(node) > 1 for node in first_ends):
            raise
        raise TopologyError(f"{error} If line {lines[0].number} is a header, write it as `source,target`.") from None


def node_keys(labels: Iterable[str]) -> dict[str, int | str]:
    """The node that each label means: an integer if all labels are, so that 10 follows 9 and 3.0 is 3."""
    distinct = dict.fromkeys(labels)
    numbers: dict[str, int | str] = {label: n for label in distinct if (n := whole_number(label)) is not None}
    if len(numbers) == len(distinct):
        return numbers
    spellings: dict[str, str] = {}
    for label in distinct:
        plain = unicodedata.normalize("NFKC", label).casefold().strip(" .,;*'")
        if (other := spellings.setdefault(plain, label)) != label:
            raise TopologyError(f"Nodes {other!r} and {label!r} look alike. Use one spelling, or distinct names.")
    return {label: label for label in distinct}


def _cell(line: Line, column: int | None) -> str:
    return line.cells[column] if column is not None and column < len(line.cells) else ""


def _weight(line: Line, column: int | None) -> float:
    if not (cell := _cell(line, column)):
        return 1.0
    if (value := number(cell)) is None:
        raise TopologyError(
            f"Line {line.number} has {cell!r} where a weight belongs. Write a number, remove the column, "
            "or name the columns in a header with `source` and `target`."
        )
    return value


def _is_numbered_pair(cells: list[str], others: list[list[str]]) -> bool:
    """Headers such as `node1,node2` or `Site A,Site B`, unless nodes have such names too."""
    pair = re.fullmatch(r"(\w{3,}?)[ _-]?[1a]\n\1[ _-]?[2b]", "\n".join(cells[:2]).lower())
    return pair is not None and not any(cell.lower().startswith(pair[1]) for row in others for cell in row[:2])


def _without_words_above_numbers(lines: list[Line]) -> list[Line]:
    """Above numbered nodes, words are a header in whatever language."""
    is_words = [all(number(cell) is None for cell in line.cells[:2]) for line in lines]
    start = is_words.index(False) if False in is_words else 0
    numbered = all(whole_number(cell) is not None for line in lines[start:] for cell in line.cells[:2] if cell)
    return lines[start:] if numbered else lines


def _check_labels(labels: list[tuple[int, str]]) -> None:
    """Any text would do as a node, so a damaged cell must be caught before it becomes one."""
    words = [(line, label) for line, label in labels if whole_number(label) is None]
    for line, label in words:
        if _MISSING_VALUE.fullmatch(label) or (len(words) == 1 and len(labels) > 2):
            raise TopologyError(
                f"Line {line} has {label!r}, which does not look like the other nodes. Mend it, or remove the line."
            )


def _check_numbering(nodes: list[int | str]) -> None:
    if isinstance(first := nodes[0], int) and first <= 1:
        for expected, node in enumerate(nodes, start=first):
            if node != expected:
                raise TopologyError(
                    f"Nodes count from {first} to {nodes[-1]}, but node {expected} has no edge. "
                    "Link it, or number the nodes without gaps."
                )


def _natural_order(node: int | str) -> tuple[list[str], str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", str(node).lower())], str(node)
