"""Tables and figures in which users' names stay text."""

import io
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.axis import Axis
from matplotlib.figure import Figure

from fedflower.base.text import shorten
from fedflower.report.table import Cell, Column, Table
from fedflower.runs.atomic import write_bytes


def write_csv(file: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    write_bytes(file, Table([Column(name, name) for name in header], list(rows)).to_csv().encode())


def write_png(file: Path, figure: Figure) -> None:
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table beside the figure has the name in full
        figure.savefig(content, format="png", dpi=130)
    write_bytes(file, content.getvalue())


def label_axis(axis: Axis, names: Sequence[str], most: int) -> None:
    """Name at most `most` evenly spaced cells of a heat map, the last among them."""
    cells = range(len(names) - 1, -1, -max(1, -(-len(names) // most)))[::-1]
    labels = [shorten(names[cell]) for cell in cells]
    is_crowded = axis.axis_name == "x" and len(labels) * max(map(len, labels)) > 70  # type: ignore[attr-defined]
    axis.set_ticks(cells, labels, parse_math=False, usetex=False, size="small", rotation=90 if is_crowded else 0)
