"""Tables of the `datasets` library, from Parquet files or the Hub, as a source."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import cache, names
from fedflower.data.source import MAX_IMAGES, NO_LABEL, Encoded, Part, Source, refuse_above, testing_split

if TYPE_CHECKING:
    from datasets import Dataset as Table


def read_parquet(files: Sequence[Path], root: Path, scratch: Path, config: Config) -> Source:
    """Files whose path below `root` has the word `test` or `val` are that split; the others train."""
    import datasets

    by_split: dict[str, list[str]] = defaultdict(list)
    for file in files:
        words = re.findall("[a-z]+", str(file.relative_to(root)).lower())
        by_split[next(filter(None, map(names.split_named, reversed(words))), names.TRAIN)].append(str(file))
    if len(by_split) == 1:
        by_split = {names.TRAIN: by_split.popitem()[1]}
    if names.TRAIN not in by_split:
        raise InputError(f"{root} has only test and validation files. Add training files, or name one file.")
    try:
        cache.require_space(scratch, sum(file.stat().st_size for file in files))
        with quiet_datasets(progress=False):
            tables = {
                split: datasets.Dataset.from_parquet(_plain_names(paths, scratch / split), cache_dir=str(scratch))
                for split, paths in by_split.items()
            }
    except InputError:
        raise
    except Exception as error:  # pyarrow and datasets raise many types on damaged files
        shown = files[0] if len(files) == 1 else root
        raise InputError(
            f"Cannot read {shown} as Parquet: {error.__cause__ or error}. Write or download it again."
        ) from None
    return source_of_tables(tables, str(root if len(files) > 1 else files[0]), config, root)


def _plain_names(paths: Sequence[str], folder: Path) -> list[Any]:
    """Links to the files, since the library reads brackets, stars and `::` in a path as patterns."""
    if not any(re.search(r"[\[\]*?]|::", path) for path in paths):
        return list(paths)
    folder.mkdir()
    links = [folder / f"{number}.parquet" for number in range(len(paths))]
    for link, path in zip(links, paths, strict=True):
        link.symlink_to(path)
    return list(map(str, links))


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


def source_of_tables(tables: Mapping[str, "Table"], origin: str, config: Config, root: Path = Path()) -> Source:
    train = tables[names.TRAIN]
    refuse_above(MAX_IMAGES, len(train), "images")
    image_column, label_column = _find_columns(train, config)
    texts = {
        split: _texts(table, label_column)
        for split, table in tables.items()
        if {image_column, label_column} <= set(table.column_names)
    }
    # Benchmarks often hide their test labels; the validation split then stands in.
    tested = testing_split([split for split, labels in texts.items() if any(labels)])
    used = [names.TRAIN, tested] if tested else [names.TRAIN]
    found = [label for split in used for label in texts[split] if label]
    if declared := getattr(train.features[label_column], "names", None):
        classes = tuple(dict.fromkeys([*declared, *sorted(set(found))]))
        class_index = {name: index for index, name in enumerate(classes)}
    else:
        classes, class_index = names.number_names(found)

    def part(split: str) -> Part:
        images = tables[split].select_columns([image_column]).with_format("arrow")
        return Part(
            labels=np.array([class_index.get(label, NO_LABEL) for label in texts[split]], dtype=np.int64),
            fetch=lambda rows: [_encoded(cell, root) for cell in images[list(rows)].column(0).to_pylist()],
            describe=lambda row: f"{origin}, {split} row {row}",
        )

    owners, owner_names = _owners(train, origin) if config.partition == "natural" else (None, ())
    return Source(classes, part(names.TRAIN), part(tested) if tested else None, owners, owner_names)


def _find_columns(table: "Table", config: Config) -> tuple[str, str]:
    import pyarrow as pa

    def holds_image(kind: pa.DataType) -> bool:
        is_pair = pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}
        return is_pair or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    schema = table.data.schema
    images = [field.name for field in schema if holds_image(field.type)]
    if not images:
        raise InputError(f"No column of {', '.join(map(repr, schema.names))} holds encoded images. Choose another set.")
    image = names.choose_column("image-column", config.image_column, images, names.IMAGE_COLUMNS, images)
    scalars = [field.name for field in schema if field.name not in images and not pa.types.is_nested(field.type)]
    if not scalars:
        raise InputError(f"No column of {', '.join(map(repr, schema.names))} holds one label per image. Add one.")
    declared = [name for name in scalars if hasattr(table.features[name], "names")]
    others = [name for name in scalars if names.column_key(name) not in names.CLIENT_COLUMNS]
    fitting = scalars if names.usual_column(scalars, names.LABEL_COLUMNS) else declared or others
    return image, names.choose_column("label-column", config.label_column, scalars, names.LABEL_COLUMNS, fitting)


def _texts(table: "Table", column: str) -> list[str]:
    """Each row's value as a name; empty where it has none."""
    values = table.select_columns([column]).with_format("arrow")[:].column(0).to_pylist()
    if declared := getattr(table.features[column], "names", None):
        return [declared[value] if value is not None and 0 <= value < len(declared) else "" for value in values]
    return [_text(value) for value in values]


def _text(value: object) -> str:
    if isinstance(value, float):  # whole numbers become floats in a pandas column with gaps
        return "" if np.isnan(value) else str(int(value) if value.is_integer() else value)
    return "" if value is None else str(value).strip()


def _owners(table: "Table", origin: str) -> tuple[np.ndarray, tuple[str, ...]]:
    clients = _texts(table, names.client_column(table.column_names, origin))
    if "" in clients:
        raise InputError(f"{origin}, train row {clients.index('')} has no client. Give it one.")
    owner_names, index = names.number_names(clients)
    return np.array([index[client] for client in clients], dtype=np.int64), owner_names


def _encoded(cell: bytes | dict[str, Any] | None, root: Path) -> Encoded:
    if isinstance(cell, dict):
        return cell["bytes"] or (root / cell["path"] if cell["path"] else b"")
    return cell or b""
