"""Refuse an edge list that is past the limits, in a tenth of the time that reading it with care would take."""

import io
from collections.abc import Sequence
from itertools import islice

from fedflower.base.tables import split_rows

from .cells import are_numbered, number
from .checks import check_edge_count, check_size
from .headers import edge_columns, names_weight
from .tables import column, usual_width

_HEAD_ROWS = 30  # titles, a count and a header lie within these


def check_long_list(text: str, delimiter: str) -> None:
    """The first rows show which columns hold the ends, and pandas counts the distinct edges in them."""
    import pandas as pd

    head = list(islice((row for row in split_rows(text, delimiter) if not row.has_comment_mark), 200))
    if len(head) <= _HEAD_ROWS:
        return
    sample = head[_HEAD_ROWS:]
    titles = next((row.cells for row in head[:_HEAD_ROWS] if edge_columns(row.cells)), [])
    width = usual_width(sample)
    # So many edges between at most 20,000 nodes repeat their ends, and a column of row numbers does not.
    has_index = width > 2 and are_numbered(column(sample, 0)) and _last_first_cell(text, delimiter) > 100_000
    shift = int(has_index and len(titles) < width)
    ends = [at + shift for at in (edge_columns(titles) or [(0, 1)])[0]]
    weights = [at + shift for at, title in enumerate(titles) if names_weight(title)][:1]
    try:
        table = pd.read_csv(
            io.BytesIO(text.encode()), sep=r"\s+" if delimiter == " " else delimiter, header=None, names=range(width),
            skiprows=sample[0].line - 1, usecols=[*ends, *weights], index_col=False,
            dtype="category", na_filter=False, skipinitialspace=True,
        )  # fmt: skip
    except ValueError:
        return  # the careful reader names the line
    for at in weights:
        table = table[~table[at].isin([cell for cell in table[at].cat.categories[:1000] if number(str(cell)) == 0])]
    check_links(*(table[at] for at in ends))


def check_links(sources: Sequence[str], targets: Sequence[str]) -> None:
    import pandas as pd

    ends = [pd.Categorical(labels) for labels in (sources, targets)]
    names = [end.categories.astype(str) for end in ends]
    nodes = names[0].union(names[1]).unique()
    check_size(len(nodes))
    first, second = (nodes.get_indexer(own)[end.codes] for own, end in zip(names, ends, strict=True))
    check_edge_count(first, second, at_least=True)


def _last_first_cell(text: str, delimiter: str) -> float:
    return max(
        number(row.cells[0]) or 0 for row in split_rows(text[text.find("\n", -4000) :].replace('"', ""), delimiter)
    )
