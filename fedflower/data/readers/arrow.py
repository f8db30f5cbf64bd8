"""Tables of the `datasets` library, from Parquet files or the Hub, as a source."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import names
from fedflower.data.account import Account
from fedflower.data.readers.archives import ImagePaths
from fedflower.data.readers.assembly import Rows, assemble
from fedflower.data.readers.columns import read_columns
from fedflower.data.readers.sheets import Sheet, as_text, training_sheet
from fedflower.data.source import MAX_IMAGES, Encoded, Source, refuse_above

if TYPE_CHECKING:
    from datasets import Dataset as Table


@dataclass(frozen=True)
class NamedTable:
    """`split` and `doubt` are those of a Sheet. `constants` are further columns, each with one value."""

    name: str
    table: "Table"
    split: str = names.TRAIN
    doubt: str = ""
    constants: Mapping[str, str] = field(default_factory=dict)


@contextmanager
def quiet_datasets(progress: bool) -> Iterator[None]:
    """Keeps the library's log and bars out of ours; `progress` leaves the bars on in a terminal."""
    import datasets

    verbosity = datasets.logging.get_verbosity()
    hide_bars = not datasets.are_progress_bars_disabled() and not (progress and sys.stderr.isatty())
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    if hide_bars:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        datasets.logging.set_verbosity(verbosity)
        if hide_bars:
            datasets.enable_progress_bars()


def read_tables(tables: Sequence[NamedTable], origin: str, config: Config, root: Path = Path()) -> Source:
    tables = sorted(tables, key=lambda named: named.split != names.TRAIN)
    sheets = [_sheet(named, origin) for named in tables]
    main = tables[sheets.index(training_sheet(sheets))].table
    starts = np.cumsum([0, *(sheet.length for sheet in sheets)])
    account = Account(int(starts[-1]))
    refuse_above(MAX_IMAGES, sum(sheet.length for sheet in sheets if sheet.split == names.TRAIN), "images")
    image_column = _image_column(main, account, config)
    cells = read_columns(sheets, image_column, account, config)
    images = [
        named.table.select_columns([image_column]).with_format("arrow")
        if image_column in named.table.column_names
        else None
        for named in tables
    ]
    for at, column in enumerate(images):
        if column is None:  # such as a sample submission
            cells.splits[starts[at] : starts[at + 1]] = [f"imageless {tables[at].name}"] * sheets[at].length
    paths = ImagePaths(root)

    def table_of(row: int) -> int:
        return int(np.searchsorted(starts, row, side="right")) - 1

    def fetch(rows: Sequence[int]) -> list[Encoded]:
        fetched = []
        for at, own in groupby(rows, table_of):
            column: Any = images[at]
            fetched += column[[row - int(starts[at]) for row in own]].column(0).to_pylist()
        return [_encoded(cell, paths) for cell in fetched]

    file_names = [_file_names(column) for column in images]

    def describe(row: int) -> str:
        at = table_of(row)
        name = file_names[at][row - starts[at]] if file_names[at] else None
        return sheets[at].describe(row - int(starts[at])) + (f" ({name})" if name else "")

    declared = getattr(main.features.get(cells.label_column), "names", ())
    rows = Rows(cells.labels, cells.splits, cells.clients, fetch, describe, cells.places, declared, groups=cells.groups)
    return assemble(rows, account, config, is_numbered=True)


def _file_names(images: "Table | None") -> list[str | None]:
    """The paths that image cells carry beside their bytes."""
    from pyarrow import compute, types

    if images is None or not types.is_struct(images.data.schema[0].type):
        return []
    return list(compute.struct_field(images[:].column(0), "path").to_pylist())


def _sheet(named: NamedTable, origin: str) -> Sheet:
    import pyarrow as pa

    table = named.table
    own = [one.name for one in table.data.schema if not (pa.types.is_nested(one.type) or holds_image(one.type))]

    @cache
    def values(column: str) -> list[str]:
        return _texts(table, column) if column in own else [named.constants[column]] * len(table)

    return Sheet(
        named.name,
        len(table),
        list(dict.fromkeys([*own, *named.constants])),
        values,
        lambda row: f"{origin}, {named.name} row {row}",
        named.split,
        named.doubt,
        declared=[name for name in own if hasattr(table.features[name], "names")],
    )


def holds_image(kind: Any) -> bool:
    import pyarrow as pa

    is_pair = pa.types.is_struct(kind) and {part.name for part in kind} == {"bytes", "path"}
    return bool(is_pair or pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _image_column(table: "Table", account: Account, config: Config) -> str:
    images = [column.name for column in table.data.schema if holds_image(column.type)]
    if not images:
        raise InputError(f"No column of {names.listed(table.column_names)} holds encoded images. Choose another set.")
    if config.image_column:
        chosen = names.named_column("image-column", config.image_column, images)
    elif not (chosen := names.usual_column(images, names.IMAGE_COLUMNS) or (images[0] if len(images) == 1 else "")):
        raise InputError(
            f"Cannot tell which column holds the image. Set image-column to one of {names.listed(images)}."
        )
    scalars = _sheet(NamedTable("", table), "").columns
    if others := [name for name in table.column_names if name != chosen and name not in scalars]:
        account.take("unused columns", names.listed(others, limit=50))
    has_label = config.label_column or config.keeps_first_rules or names.usual_column(scalars, names.LABEL_COLUMNS)
    if not has_label and (lists := names.usual_column([c for c in others if c not in images], names.LABEL_COLUMNS)):
        raise InputError(
            f"The column {lists!r} can hold several labels in a row, and an image can have only one. "
            "Set label-column to a column with one value in each row."
        )
    return chosen


def _texts(table: "Table", column: str) -> list[str]:
    """Each row's value as a name; empty where it has none."""
    values = table.select_columns([column]).with_format("arrow")[:].column(0).to_pylist()
    if declared := getattr(table.features[column], "names", None):
        return [declared[value] if value is not None and 0 <= value < len(declared) else "" for value in values]
    return [as_text(value) for value in values]


def _encoded(cell: bytes | dict[str, Any] | None, paths: ImagePaths) -> Encoded:
    if isinstance(cell, dict):
        return cell["bytes"] or (paths.fetch(cell["path"]) if cell["path"] else b"")
    return cell or b""
