"""The table of a fleet's link speeds."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedflower.base.errors import InputError, did_you_mean
from fedflower.base.headers import find_header
from fedflower.base.limits import check_size
from fedflower.base.tables import Row, read_table
from fedflower.base.text import shorten
from fedflower.data.names import fold

_NAME, _SERVER, _DEFAULT = "client", "server", "default"
_UP, _DOWN, _LATENCY, _SPEED = COLUMNS = "upload-mbps", "download-mbps", "latency-ms", "images-per-second"
_UNITS = {_UP: "Mbps|mbps|Mbit/s", _DOWN: "Mbps|mbps|Mbit/s", _LATENCY: "ms", _SPEED: "images/s"}
_BYTES_PER_MEGABIT = 125_000
_MOST_MEGABYTES = 2  # some 50,000 clients
_EXAMPLE = f"{_NAME},{','.join(COLUMNS)}"


@dataclass(frozen=True, eq=False)
class Links:
    """An entry per client, and then the server's. Infinity is no limit."""

    up: np.ndarray
    """Bytes per second; likewise `down`."""
    down: np.ndarray
    latency: np.ndarray
    """Seconds."""
    speed: np.ndarray
    """Images per second."""

    @property
    def server(self) -> int:
        return len(self.up) - 1

    @property
    def notes(self) -> list[str]:
        notes = []
        if np.isinf([self.up[-1], self.down[-1]]).any():
            notes.append("The links table sets no limit on the server's link, so it is taken as unlimited.")
        if np.isinf(self.speed[:-1]).all():
            notes.append(f"The links table has no {_SPEED}, so the simulated time leaves training out.")
        return notes

    def to_json(self) -> dict[str, Any]:
        return {name: [x if math.isfinite(x) else None for x in values.tolist()] for name, values in vars(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(**{name: np.array([math.inf if x is None else x for x in xs]) for name, xs in stored.items()})


@dataclass(frozen=True)
class LinkTable:
    file: Path
    rows: dict[str, dict[str, float]]
    """By folded name. A blank cell is left out."""

    @classmethod
    def read(cls, path: str | Path) -> Self:
        file = Path(path).expanduser()
        try:
            check_size(file, _MOST_MEGABYTES, "a links table")
            table = read_table(file, _is_header)
        except OSError as error:
            raise InputError(f"Cannot read the links table {file}: {error.strerror}.") from None
        if not (found := find_header(table.rows, _is_header)):
            raise InputError(f"{file} is not a links table. Its first row must be: {_EXAMPLE}")
        columns, rows = _columns(file, found.header), dict[str, dict[str, float]]()
        for row in found.body:
            is_rule = all(set(cell) <= set("-:") for cell in row.cells)
            if not (row.has_comment_mark or is_rule):
                name, values = _entry(f"{file}, line {row.line}", columns, row, table.delimiter)
                if rows.setdefault(name, values) != values:
                    raise InputError(f"{file}, line {row.line}: {shorten(name)!r} has two rows. Keep one.")
        return cls(file, rows)

    @property
    def sites(self) -> list[str]:
        """The names that have a row. Numbers name no site, since they stand for any client."""
        return [name for name in self.rows if name not in (_SERVER, _DEFAULT) and not name.isdecimal()]

    @property
    def is_whole_fleet(self) -> bool:
        return bool(self.sites) and _DEFAULT not in self.rows

    def resolve(self, names: Sequence[str]) -> Links:
        """`names` has an entry per client, which is empty where it has no name. Its number will do for any."""
        folded = [fold(name) for name in names]
        if reserved := {_SERVER, _DEFAULT} & set(folded):
            raise InputError(f"In {self.file}, {min(reserved)!r} has a meaning of its own. Rename that site.")
        has_numeric_names = any(name.isdecimal() for name in folded)
        keys = [name if name in self.rows or has_numeric_names else str(c) for c, name in enumerate(folded)]
        unknown = self.rows.keys() - {*keys, _SERVER, _DEFAULT}
        # A table may list more sites than a run uses, but a misspelt one must not quietly get the default.
        if unknown and not set(keys) <= self.rows.keys():
            hint = did_you_mean(min(unknown), filter(None, folded)) or f" Use a name, or 0 to {len(names) - 1}."
            raise InputError(f"{self.file} names {shorten(min(unknown))!r}, which is no client of this run.{hint}")
        entries = [self.rows.get(_DEFAULT, {}) | self.rows.get(key, {}) for key in keys]
        for column in (_UP, _DOWN, *([_SPEED] if any(_SPEED in entry for entry in entries) else [])):
            for client, entry in enumerate(entries):
                if column not in entry:
                    who = shorten(names[client]) or f"client {client}"
                    raise InputError(f"{self.file} gives no {column} for {who}. Add it, or a row named {_DEFAULT}.")
        entries.append(self.rows.get(_SERVER, {}))
        up, down, speed = (np.array([entry.get(c, math.inf) for entry in entries]) for c in (_UP, _DOWN, _SPEED))
        latency = np.array([entry.get(_LATENCY, 0.0) for entry in entries]) / 1000
        return Links(up * _BYTES_PER_MEGABIT, down * _BYTES_PER_MEGABIT, latency, speed)


def _column_name(cell: str) -> str:
    name = "-".join(re.findall(r"[^\W_]+", cell.casefold()))
    return _NAME if name in ("site", "device", "name") else name


def _is_header(row: Row) -> bool:
    return bool({_UP, _DOWN, _LATENCY, _SPEED} & set(map(_column_name, row.cells)))


def _columns(file: Path, header: Row) -> list[str]:
    """Other columns, such as remarks, are passed over, unless they look like a slip."""
    columns = list(map(_column_name, header.cells))
    for cell, column in zip(header.cells, columns, strict=True):
        if "MBps" in cell:
            raise InputError(f"{file}: {cell!r} would be megabytes. Give megabits per second, as {column}.")
        if column not in (_NAME, *COLUMNS) and (hint := did_you_mean(column, set(COLUMNS) - set(columns))):
            raise InputError(f"{file} has the unknown column {shorten(cell)!r}.{hint}")
        if column in (_NAME, *COLUMNS) and columns.count(column) > 1:
            raise InputError(f"{file} has the column {column} twice. Keep one.")
    if missing := [column for column in (_NAME, _UP, _DOWN) if column not in columns]:
        raise InputError(f"{file} lacks the column {missing[0]}. Its first row must be: {_EXAMPLE}")
    return columns


def _entry(place: str, columns: list[str], row: Row, delimiter: str) -> tuple[str, dict[str, float]]:
    if any(row.cells[len(columns) :]):
        raise InputError(f"{place} has more cells than the first row. Write decimals with a point.")
    cells = dict(zip(columns, row.cells, strict=False))
    if not (name := fold(cells.get(_NAME, ""))):
        raise InputError(f"{place} names no client.")
    given = {column: cells[column] for column in COLUMNS if cells.get(column, "").casefold() not in ("", "na", "n/a")}
    values = {column: _number(f"{place}: {column}", cell, column, delimiter) for column, cell in given.items()}
    return re.sub(r"^(\d+)\.0$", r"\1", name), values


def _number(place: str, cell: str, column: str, delimiter: str) -> float:
    text = re.sub(rf"\s*({_UNITS[column]})$", "", cell)
    if re.fullmatch(rf"[1-9]\d{{0,2}}[,{'.' if delimiter == ';' else ''}]\d{{3}}", text):
        raise InputError(f"{place} = {cell!r} may be thousands or a decimal. Write it without that mark.")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not (0 <= value < 1e7 if column == _LATENCY else 1e-6 <= value < 1e12):
        raise InputError(f"{place} = {shorten(cell)!r} must be a number {'from' if column == _LATENCY else 'above'} 0.")
    return value
