"""Write a single table or figure, in which users' names stay text."""

import io
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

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


def save_figure(file: Path, figure: Figure) -> None:
    """In the format that the file's suffix names."""
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=150)
