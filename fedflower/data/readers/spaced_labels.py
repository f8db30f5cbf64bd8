"""Lists whose cells are parted by spaces, in which a label may have several words."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedflower.base.errors import InputError
from fedflower.base.tables import Row
from fedflower.config import Config
from fedflower.data import names
from fedflower.data.readers.image_finder import ImageFinder, has_image_suffix

_SAMPLE_ROWS = 50


def with_whole_labels(file: Path, rows: Sequence[Row], finder: ImageFinder, config: Config) -> list[Row]:
    """Each row with the words before its file as one cell, and those after it too. Numbers and splits stay apart."""
    if any(" " in cell for row in rows for cell in row.cells):  # its writer puts quotes around such labels
        return list(rows)
    place = _place_of_the_file(rows, finder)
    places = [place % len(row.cells) for row in rows]
    before = _joined(file, [row.cells[:at] for row, at in zip(rows, places, strict=True)], config)
    after = _joined(file, [row.cells[at + 1 :] for row, at in zip(rows, places, strict=True)], config)
    sides = zip(rows, before, places, after, strict=True)
    return [row._replace(cells=[*first, row.cells[at], *last]) for row, first, at, last in sides]


def _place_of_the_file(rows: Sequence[Row], finder: ImageFinder) -> int:
    """It counts from the row's end where the label comes first. Files may go by their ids."""
    sample = rows[:_SAMPLE_ROWS]
    width = min(len(row.cells) for row in sample)

    def files_at(place: int) -> tuple[int, int]:
        cells = {row.cells[place] for row in sample}
        return (named := sum(map(has_image_suffix, cells))), 0 if named else sum(map(finder.knows, cells))

    return max([*range(width), *range(-width, 0)], key=files_at)


def _joined(file: Path, sides: list[list[str]], config: Config) -> list[list[str]]:
    """The cells on one side of each row's file."""
    if all(len(cells) < 2 for cells in sides) or not all(sides):
        return sides
    firsts, lasts = ({cells[end] for cells in sides} for end in (0, -1))
    if _are_splits(firsts) or not any(map(str.isalpha, "".join(firsts))):
        rests = _joined(file, [cells[1:] for cells in sides], config)
        return [[cells[0], *rest] for cells, rest in zip(sides, rests, strict=True)]
    if _are_splits(lasts):
        rests = _joined(file, [cells[:-1] for cells in sides], config)
        return [[*rest, cells[-1]] for cells, rest in zip(sides, rests, strict=True)]
    if {len(cells) for cells in sides} == {2} and not config.has_distinct_classes:
        _refuse_clients(file, set(map(tuple, sides)))
    return [[" ".join(cells)] for cells in sides]


def _are_splits(cells: set[str]) -> bool:
    found = set(map(names.split_named, cells))
    return None not in found and len(found) > 1


def _refuse_clients(file: Path, pairs: set[tuple[str, ...]]) -> None:
    """A label and a client vary apart from each other, which the words of a name seldom do."""
    firsts, seconds = (Counter(pair[at] for pair in pairs) for at in (0, 1))
    if crossed := sorted(pair for pair in pairs if firsts[pair[0]] > 1 and seconds[pair[1]] > 1):
        raise InputError(
            f"In {file}, {' '.join(crossed[0])!r} may be one label, or a label and a client. For the former, set "
            'class-names = distinct. For the latter, set partition = natural, or label-column = "column 2".'
        )
