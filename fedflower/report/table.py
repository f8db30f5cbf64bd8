"""A table of typed cells, and its forms as text, CSV and LaTeX."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fedflower.report.spread import Spread

Cell = str | float | Spread | None

_FORMULA_STARTS = ("=", "+", "-", "@")
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    # At the start of a row, the preceding \\ would take [ or * as its own argument.
    | {mark: f"{{{mark}}}" for mark in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "\n": " ", "\r": " "}
)


@dataclass(frozen=True)
class Column:
    heading: str
    name: str
    """The CSV heading. CSV cells are plain numbers, in the units of metrics.jsonl."""
    show: Callable[[Any], str] = str
    csv_only: bool = False

    @property
    def is_text(self) -> bool:
        return self.show is str


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""

    @property
    def header(self) -> list[str]:
        return [column.heading for column in self.columns]

    @property
    def text_rows(self) -> list[list[str]]:
        return [
            ["" if cell is None else column.show(cell) for column, cell in zip(self.columns, row, strict=True)]
            for row in self.rows
        ]

    def for_reading(self) -> "Table":
        """The table without the columns that are empty, or only for CSV."""
        kept = [
            index
            for index, column in enumerate(self.columns)
            if not column.csv_only and any(row[index] is not None for row in self.rows)
        ]
        rows = [[row[index] for index in kept] for row in self.rows]
        return Table([self.columns[index] for index in kept], rows, self.caption)

    def to_csv(self) -> str:
        """A column of spreads becomes four: mean, standard deviation, lowest and highest."""
        spreads = [any(isinstance(row[index], Spread) for row in self.rows) for index in range(len(self.columns))]
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(
            _as_text(column.name + suffix)
            for column, is_spread in zip(self.columns, spreads, strict=True)
            for suffix in (("_mean", "_sd", "_min", "_max") if is_spread else ("",))
        )
        for row in self.rows:
            writer.writerow(part for pair in zip(row, spreads, strict=True) for part in _csv_cells(*pair))
        return text.getvalue()

    def to_latex(self) -> str:
        """A `tabular` for the booktabs package, below its caption as a comment."""
        header, *rows = (
            " & ".join(cell.translate(_LATEX) for cell in row) + r" \\" for row in (self.header, *self.text_rows)
        )
        alignment = "".join("l" if column.is_text else "r" for column in self.columns)
        begin, end = rf"\begin{{tabular}}{{{alignment}}}", r"\end{tabular}"
        return "\n".join([f"% {self.caption}", begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", end, ""])


def percent(value: float | Spread) -> str:
    if not isinstance(value, Spread):
        return f"{100 * value:.2f}"
    return percent(value.mean) + ("" if value.deviation is None else f" ± {percent(value.deviation)}")


def count(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) or value >= 100 else f"{value:.1f}"


def _csv_cells(cell: Cell, is_spread: bool) -> Sequence[str | float | None]:
    if isinstance(cell, Spread):
        return [None if part is None else round(part, 10) for part in (cell.mean, cell.deviation, cell.low, cell.high)]
    return [_as_text(cell) if isinstance(cell, str) else cell] * (4 if is_spread else 1)


def _as_text(text: str) -> str:
    """A cell is marked as text where a spreadsheet would run it as a formula."""
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text
