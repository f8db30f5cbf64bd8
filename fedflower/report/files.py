"""A single table or figure as a file, in which users' names stay text."""

import io
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from fedflower.report.table import Cell, Column, Table
from fedflower.runs.outputs import write_output


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> bytes:
    return Table([Column(name, name) for name in header], list(rows)).to_csv().encode()


def figure_bytes(figure: Figure, kind: str = "png", dpi: int = 130) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table beside the figure has the name in full
        figure.savefig(content, format=kind, dpi=dpi)
    return content.getvalue()


def save_figure(file: Path, figure: Figure) -> None:
    """Save the figure in the format that the file's suffix names."""
    write_output(file, figure_bytes(figure, file.suffix[1:].lower(), dpi=150))
