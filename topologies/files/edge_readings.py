"""Which rows and columns of an edge list hold its edges. Where two readings make sense, the file is refused."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fedflower.base.headers import numbers_columns
from fedflower.base.tables import Row, column

from ..checks import TopologyError, UnclearWeightsError
from ..topology import Topology
from .cells import are_numbered, count_up, is_word, number, whole_number
from .edge_lists import EdgeList
from .request import Request
from .rows import shown, usual_width
from .titles import edge_columns, names_index, names_weight, numbered_pair, stem_of

_SETTLE = "To settle it, name every column in a header, with `source` and `target` above the edge's ends."


class Reading(NamedTuple):
    edges: EdgeList
    meaning: str = ""
    """How a rival differs from the plain reading."""
    stands_alone: bool = False
    """Whether its signs are clear enough to take it where the plain reading fails."""
    is_suspected: bool = False
    """Whether its signs discredit a plain reading that has loops or repeats, even if it fails too."""
    fits_header: bool = False
    """Whether it alone gives each column a title. Its failure is then no ground for taking the plain reading."""


def names_ends(row: Row, rows: Sequence[Row]) -> bool:
    """Whether the row is a header that names an edge's two ends, and not an edge between nodes of such names."""
    if not (pairs := edge_columns(row.cells)):
        return False
    titles = [row.cells[at] for at in pairs[0]]
    others = [other.cells for other in rows if other.cells != row.cells]
    if min(pairs[0]) and names_index(row.cells[0]) and len(others) > len(row.cells):
        return True
    nodes = {cell for cells in others for cell in cells[: max(pairs[0]) + 2]}
    if pairs == numbered_pair(row.cells):
        stem = stem_of(titles[0])
        return not any(node.lower().startswith(stem) for node in nodes)
    if not nodes & set(titles) or [title.lower() for title in titles] == ["source", "target"]:
        return True
    if not nodes >= set(titles) and all(len(title.split()) == 1 for title in titles) and row is rows[0]:
        raise TopologyError(f"{shown(row)} is either a header or an edge. Put `source,target` above the edges.")
    return False


def from_named_columns(header: Row, rows: Sequence[Row], request: Request) -> Topology:
    plain, *others = (EdgeList(rows, *pair, header.cells, True) for pair in edge_columns(header.cells))
    rivals = [Reading(edges, f"the ends are {_ends(edges)}", stands_alone=True) for edges in others]
    if rows and usual_width(rows) == len(header.cells) + 1 and are_numbered(first := column(rows, 0)):
        # R's write.table, and pandas between spaces, write no title above the row numbers.
        shifted = EdgeList(rows, plain.source + 1, plain.target + 1, ["", *header.cells], True)
        if _ends_are_alike(shifted):
            counts = count_up(first)
            rivals.append(Reading(shifted, "column 1 numbers the rows", counts, counts, len(header.cells) > 2))
    return _the_one_reading(plain, rivals, request)


def from_unnamed_columns(rows: Sequence[Row], request: Request, third_is_weight: bool = False) -> Topology:
    """Read the first two columns as the ends, after any that numbers the rows."""
    start = words_above_numbers(rows)
    header, body = rows[start - 1].cells if start else [], rows[start:]
    first = next(at for at, title in enumerate([*header, "end"]) if not names_index(title))
    if any(map(names_weight, header[first + 3 :])):
        raise TopologyError(f"{shown(rows[start - 1])} does not say which two columns are the edge's ends. {_SETTLE}")
    titles = header or (["", "", "weight"] if third_is_weight else [])
    plain = EdgeList(body, first, first + 1, titles)
    try:
        topology = _the_one_reading(plain, [] if third_is_weight else list(_rivals(plain)), request)
    except TopologyError as error:
        top = [end[0] for end in plain.ends]
        occur_once = all(sum(end.count(label) for end in plain.ends) == 1 for label in top)
        if start or not occur_once or all(whole_number(label) is not None for end in plain.ends for label in end):
            raise
        raise TopologyError(f"{error} If line {body[0].line} is a header, write it as `source,target`.") from None
    return topology.with_notes(*(f"{shown(row)} is read as a header." for row in rows[:start]))


def words_above_numbers(rows: Sequence[Row]) -> int:
    """How many rows are a header, in whatever language, since they stand above numbered nodes or rows."""
    top, rest = rows[0].cells, rows[1:]
    if rest and len(top) > 2 and names_index(top[0]) and all(top[1:]):
        return int(None not in map(whole_number, column(rest, 0)))
    if rest and any(map(names_weight, top[2:])):
        return 1
    start = next((at for at, row in enumerate(rows) if any(number(cell) is not None for cell in row.cells[:2])), 0)
    numbered = start and all(whole_number(cell) is not None for row in rows[start:] for cell in row.cells[:2] if cell)
    return start if numbered else 0


def _rivals(plain: EdgeList) -> Iterator[Reading]:
    rows, first, titles = plain.rows, plain.source, list(plain.titles)
    top, rest, width = rows[0], rows[1:], usual_width(rows[1:] or rows)
    if width > first + 2:
        is_short = len(titles) == width - 1
        shifted = EdgeList(rows, first + 1, first + 2, ["", *titles] if is_short else titles)
        numbers = column(rows, first)
        may_number_rows = are_numbered(numbers) or (numbers[0] == "0" and not plain.is_simple())
        if may_number_rows and _ends_are_alike(shifted) and not any(map(names_weight, shifted.titles[: first + 3])):
            is_clear = count_up(numbers) and (bool(titles) or all(map(is_word, shifted.ends[1])))
            fits_header = is_short and len(titles) > 2
            yield Reading(shifted, f"column {first + 1} numbers the rows", is_clear, count_up(numbers), fits_header)
    if titles or not rest:
        return
    if any(len(row.cells) > 2 for row in rows) and _lists_neighbours(rows):
        links = [row._replace(cells=[row.cells[0], cell]) for row in rows for cell in row.cells[1:] if cell]
        yield Reading(EdgeList(links), "each row lists a node's neighbours (end the file's name in .adjlist)")
    if (
        len(top.cells) == width - 1 > 1
        and count_up(column(rest, 0))
        and (numbers_columns(top) or all(map(is_word, top.cells)))
    ):
        shifted = EdgeList(rest, 1, 2)
        if _ends_are_alike(shifted):
            meaning = f"line {top.line} is a header and column 1 numbers the rows"
            yield Reading(shifted, meaning, is_suspected=True)
    if numbers_columns(top) and width > 2 and not any(cell.isdecimal() for cell in column(rest, 2)):
        yield Reading(EdgeList(rest), f"line {top.line} numbers the columns")
    *sizes, edges = (whole_number(cell) for cell in top.cells if cell)
    if edges == len(rest) and set(sizes) == {len({cell for row in rest for cell in row.cells[:2]})}:
        meaning = f"line {top.line} counts the nodes and the edges"
        yield Reading(EdgeList(rest), meaning, stands_alone=True)


def _lists_neighbours(rows: Sequence[Row]) -> bool:
    nodes = set(column(rows, 0))
    return len(nodes) == len(rows) and all(cell in nodes for row in rows for cell in row.cells if cell)


def _ends_are_alike(edges: EdgeList) -> bool:
    """Whether both columns are written as nodes of one graph would be: neither has fractions, or numbers alone."""
    kinds = [
        {"word" if is_word(cell) else "digits" if cell.isdecimal() else whole_number(cell) is not None for cell in end}
        for end in edges.ends
    ]
    return False not in kinds[0] | kinds[1] and bool(kinds[0] & kinds[1])


def _the_one_reading(plain: EdgeList, rivals: Sequence[Reading], request: Request) -> Topology:
    if not rivals:
        return plain.topology(request)
    topology, failure = _attempt(plain, request)
    is_sound = topology is not None and plain.is_simple()
    simple = [rival for rival in rivals if rival.edges.is_simple()]
    sound = [(rival, graph) for rival in simple if (graph := _attempt(rival.edges, request)[0])]
    fitting = [rival.meaning for rival in rivals if rival.fits_header and not sound]
    if topology and is_sound:
        sound = [(rival, graph) for rival, graph in sound if _rivals_a_sound_reading(rival, graph, topology)]
    elif len(sound) == 1 and sound[0][0].stands_alone:
        return sound[0][1].with_notes(f"It is read so that {sound[0][0].meaning}.")
    doubts = [f"{rival.meaning}, and the graph has {graph.num_clients} nodes" for rival, graph in sound]
    if topology:
        doubts = doubts or fitting or [rival.meaning for rival in rivals if rival.is_suspected and not is_sound]
    if failure and not doubts:
        raise failure
    if topology and not doubts:
        return topology
    outcome = f"the graph has {topology.num_clients} nodes" if topology else f"they are refused: {failure}".rstrip(".")
    raise TopologyError(
        f"The file can be read in more than one way. Either {'; or '.join(doubts)}. Or the edges are {_ends(plain)} "
        f"from line {plain.rows[0].line} on, and {outcome}. {_SETTLE}"
    )


def _attempt(edges: EdgeList, request: Request) -> tuple[Topology | None, TopologyError | None]:
    try:
        return edges.topology(request), None
    except UnclearWeightsError:
        raise
    except TopologyError as error:
        return None, error


def _rivals_a_sound_reading(rival: Reading, graph: Topology, plain: Topology) -> bool:
    if graph.equals(plain):
        return False
    if rival.edges.ends_are_named and rival.edges.titles[0]:
        return True
    # One weight for all edges looks like a star around a node of that number, and any weights like scattered nodes.
    numbers = [int(node) for node in graph.node_names if node.isdecimal()]
    has_gaps = len(numbers) == graph.num_clients and numbers[-1] - numbers[0] >= len(numbers)
    return not (rival.edges.source and (has_gaps or len(set(rival.edges.ends[1])) == 1))


def _ends(edges: EdgeList) -> str:
    return f"in {edges.describe(edges.source)} and {edges.describe(edges.target)}"
