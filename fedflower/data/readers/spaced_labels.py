"""Lists whose cells are parted by spaces, in which a label may have several words."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedflower.base.errors import InputError
from fedflower.base.tables import Row
from fedflower.config import Config
from fedflower.data import names
from fedflower.data.readers.image_finder import ImageFinder, has_image_suffix


def with_whole_labels(file: Path, rows: Sequence[Row], finder: ImageFinder, config: Config) -> list[Row]:
    """Each row with all the words after its file, or else before it, as one cell. A last word may be the split."""
    if any(" " in cell for row in rows for cell in row.cells):  # its writer puts quotes around such labels
        return list(rows)
    # Where files go by their ids, a row's number may come first.
    usual = int(rows[0].cells[0].isdecimal() and finder.knows("".join(rows[0].cells[1:2])))
    places = {next((at for at, cell in enumerate(row.cells) if has_image_suffix(cell)), usual) for row in rows}
    ends_in_file = all(has_image_suffix(row.cells[-1]) for row in rows)
    if ends_in_file and not all(row.cells[0].isdecimal() for row in rows):
        start, end = 0, -1
    elif len(places) == 1 and not ends_in_file:
        start, end = places.pop() + 1, -1 if _are_splits([row.cells[-1] for row in rows]) else None
        start += _are_splits(["".join(row.cells[start : start + 1]) for row in rows])
    else:
        return list(rows)
    labels = [tuple(row.cells[start:end]) for row in rows]
    if all(not any(map(str.isalpha, label[0])) for label in labels if label):  # numbers are columns of their own
        return list(rows)
    if {len(label) for label in labels} == {2} and not config.has_distinct_classes:
        _refuse_clients(file, set(labels))
    return [
        row._replace(cells=[*row.cells[:start], " ".join(label), *(row.cells[end:] if end else ())])
        for row, label in zip(rows, labels, strict=True)
    ]


def _are_splits(cells: Sequence[str]) -> bool:
    found = set(map(names.split_named, set(cells)))
    return None not in found and len(found) > 1


def _refuse_clients(file: Path, pairs: set[tuple[str, ...]]) -> None:
    """A label and a client vary apart from each other, which the words of a name seldom do."""
    firsts, seconds = (Counter(pair[at] for pair in pairs) for at in (0, 1))
    if crossed := sorted(pair for pair in pairs if firsts[pair[0]] > 1 and seconds[pair[1]] > 1):
        raise InputError(
            f"In {file}, {' '.join(crossed[0])!r} may be one label, or a label and a client. For the former, set "
            'class-names = distinct. For the latter, set partition = natural, or label-column = "column 2".'
        )
