"""A table of typed cells, and its forms as text, CSV and LaTeX."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fedflower.report.spread import Interval, Spread

if TYPE_CHECKING:
    from pandas import DataFrame

Cell = str | float | Spread | Interval | None

_PARTS: dict[type, dict[str, str]] = {
    Spread: {"_mean": "mean", "_sd": "deviation", "_min": "low", "_max": "high"},
    Interval: {"": "mean", "_low": "low", "_high": "high"},
}
_MINUS = re.compile(r"(?<![\w-])-(?=\d)")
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
        return self._with_only(
            [
                index
                for index, column in enumerate(self.columns)
                if not column.csv_only and any(row[index] is not None for row in self.rows)
            ]
        )

    def without(self, *names: str) -> "Table":
        return self._with_only([index for index, column in enumerate(self.columns) if column.name not in names])

    def to_csv(self) -> str:
        text = io.StringIO()
        rows = ([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in self._plain_rows())
        csv.writer(text).writerows(rows)
        return text.getvalue()

    def to_text(self) -> str:
        """For a terminal."""
        rows = [self.header, *self.text_rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]) for first, *others in rows)
        return "".join(f"{line.rstrip()}\n" for line in lines)

    def to_frame(self) -> "DataFrame":
        """It has the columns and the numbers of the CSV."""
        from pandas import DataFrame

        header, *rows = self._plain_rows()
        return DataFrame([[math.nan if cell is None else cell for cell in row] for row in rows], columns=header)

    def to_latex(self) -> str:
        """A `tabular` for the booktabs package, below its caption as a comment."""
        header, *rows = (" & ".join(map(_as_latex, row)) + r" \\" for row in (self.header, *self.text_rows))
        alignment = "".join("l" if column.is_text else "r" for column in self.columns)
        begin, end = rf"\begin{{tabular}}{{{alignment}}}", r"\end{tabular}"
        return "\n".join([f"% {self.caption}", begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", end, ""])

    def _with_only(self, kept: Sequence[int]) -> "Table":
        rows = [[row[index] for index in kept] for row in self.rows]
        return Table([self.columns[index] for index in kept], rows, self.caption)

    def _plain_rows(self) -> Iterator[list[Any]]:
        """The header, then the rows. A column of spreads or of intervals becomes a column for each of their numbers."""
        parts = [
            next((_PARTS[type(row[index])] for row in self.rows if type(row[index]) in _PARTS), {"": ""})
            for index in range(len(self.columns))
        ]
        yield [column.name + suffix for column, own in zip(self.columns, parts, strict=True) for suffix in own]
        for row in self.rows:
            yield [_part_of(cell, name) for cell, own in zip(row, parts, strict=True) for name in own.values()]


def percent(value: float | Spread) -> str:
    if not isinstance(value, Spread):
        return f"{100 * value:.2f}"
    return percent(value.mean) + ("" if value.deviation is None else f" ± {percent(value.deviation)}")


def count(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) or value >= 100 else f"{value:.1f}"


def points(difference: Interval) -> str:
    mean, low, high = (part is not None and f"{100 * part:+.2f}" for part in vars(difference).values())
    return f"{mean} [{low}, {high}]" if low else str(mean)


def _part_of(cell: Cell, name: str) -> Cell:
    if not isinstance(cell, Spread | Interval):
        return cell
    return None if (part := getattr(cell, name)) is None else float(round(part, 10))


def _as_latex(text: str) -> str:
    return _MINUS.sub("$-$", text.translate(_LATEX))


def as_text(text: str) -> str:
    """A cell is marked as text where a spreadsheet would run it as a formula."""
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text
