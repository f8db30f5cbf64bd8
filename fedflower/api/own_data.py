"""Write the caller's images to files, which Flower's processes and a resumed run read like any other data set."""

import hashlib
import io
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

from fedflower.base import owner_only
from fedflower.base.errors import InputError
from fedflower.config.values import plain
from fedflower.data import names
from fedflower.data.readers.arrow import holds_image
from fedflower.data.readers.sheets import as_text

if TYPE_CHECKING:
    from datasets import Dataset as Table

_KINDS = (
    "Give a pair (images, labels), a torch Dataset or a datasets.Dataset, or a dict of those under 'train' and 'test'."
)
_MIXED = "dataset has both arrays and Pillow images. Give one kind."
_ROWS_AT_ONCE = 128
_ROWS_READ_TWICE = 20

Row = tuple[Any, dict[str, Any]]
"""An image, as an array or of Pillow, and its other columns."""


def stored(inputs: Path, name: str, suffix: str, write: Callable[[Path], object]) -> Path:
    """Keeps the file or folder that `write` makes. It is named by its content, so that runs share it."""
    try:
        owner_only.make_folder(inputs)
        (inputs / ".gitignore").write_text("*\n")
    except OSError as error:
        raise InputError(f"Cannot keep the data beside the run's folder: {error}. Choose another `out`.") from None
    with TemporaryDirectory(dir=inputs) as scratch:
        write(staged := Path(scratch, name))
        digest = hashlib.sha256()
        for file in sorted(staged.iterdir()) if staged.is_dir() else [staged]:
            with file.open("rb") as stream:
                digest.update(file.name.encode() + hashlib.file_digest(stream, "sha256").digest())
        kept = inputs / f"{name}-{digest.hexdigest()[:12]}{suffix}"
        if not kept.exists():  # a new date would have the images decoded again
            staged.replace(kept)
    return kept


def splits_of(dataset: Any) -> dict[str, Any]:
    """The parts by the names of their splits."""
    if not isinstance(dataset, Mapping):
        return {names.TRAIN: dataset}
    splits = {names.split_meant(str(name)) or "": part for name, part in dataset.items()}
    if "" in splits or names.TRAIN not in splits or len(splits) < len(dataset):
        raise InputError(f"dataset has the keys {names.listed(map(str, dataset))}. {_KINDS}")
    return splits


def length_of(part: Any) -> int:
    return len(part[0] if _is_pair(part) else part)


def store_dataset(dataset: Any, inputs: Path) -> Path:
    splits = splits_of(dataset)
    for part in splits.values():
        _check(part)
    are_encoded = {
        _is_table_of_files(part) or isinstance(next(_rows(part))[0], Image.Image) for part in splits.values()
    }
    if len(are_encoded) > 1:
        raise InputError(_MIXED)
    suffix, write = ("", _write_parquet) if are_encoded.pop() else (".npz", _write_npz)
    return stored(inputs, "images", suffix, partial(write, splits))


def is_table(part: Any) -> bool:
    """Whether it is a datasets.Dataset. That library takes seconds to import."""
    return hasattr(part, "column_names") and hasattr(part, "with_format")


def _is_pair(part: Any) -> bool:
    return isinstance(part, tuple | list) and len(part) == 2


def _is_table_of_files(part: Any) -> bool:
    return is_table(part) and any(holds_image(column.type) for column in part.data.schema)


def _check(part: Any) -> None:
    pieces = part if _is_pair(part) else [part]
    has_rows = all(hasattr(piece, "__len__") and hasattr(piece, "__getitem__") for piece in pieces)
    if not has_rows or hasattr(part, "ndim") or isinstance(part, type):
        raise InputError(f"dataset cannot be this {type(part).__name__}. {_KINDS}")
    if len(pieces[0]) != len(pieces[-1]):
        raise InputError(f"dataset has {len(pieces[0]):,} images, and {len(pieces[-1]):,} labels. {_KINDS}")
    if not length_of(part):
        raise InputError("dataset has a split without images. Leave it out.")
    if is_table(part):
        if part.format["type"] == "custom":
            raise InputError("dataset has a transform, which would not be applied. Pass dataset.with_format(None).")
        return
    for (first, _), (again, _) in islice(zip(_rows(part), _rows(part), strict=True), _ROWS_READ_TWICE):
        if np.asarray(first).tobytes() != np.asarray(again).tobytes():
            raise InputError(
                "dataset gives other pixels each time, and each image is read only once. Take the random steps out of "
                'its transform, and set augment="crop-flip" or "resized-crop".'
            )


def _rows(part: Any) -> Iterator[Row]:
    if is_table(part):
        part = part.with_format("numpy")
    items = zip(*part, strict=True) if _is_pair(part) else (part[row] for row in range(len(part)))
    for row, item in enumerate(items):
        cells = dict(zip(("image", "label"), item, strict=False)) if isinstance(item, tuple | list) else item
        found = [name for name in cells if _is_image(cells[name])] if isinstance(cells, Mapping) else []
        if not (name := names.usual_column(found, names.IMAGE_COLUMNS) or (len(found) == 1 and found[0])):
            raise InputError(
                f"Row {row} of dataset is not one image with its label. An image is a Pillow image, or an array of the "
                f"shape H x W, H x W x C or C x H x W, so reshape flat rows. {_KINDS}"
            )
        if hasattr(image := cells[name], "numpy"):
            image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        yield image, {column: plain(value) for column, value in cells.items() if column not in found}


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 1


def _class_names(part: Any) -> list[str]:
    """Those that the label column of a table or one of torchvision's sets declares."""
    if is_table(part):
        column = names.usual_column(part.column_names, names.LABEL_COLUMNS)
        return list(getattr(part.features.get(column), "names", ()))
    while hasattr(part, "indices") and hasattr(part, "dataset"):  # a Subset
        part = part.dataset
    classes = () if getattr(part, "target_transform", None) else getattr(part, "classes", ())
    are_names = all(isinstance(name, str) for name in classes) and len(set(classes)) == len(classes)
    return list(classes) if are_names else []


def _write_npz(splits: Mapping[str, Any], file: Path) -> None:
    """An image at a time, so that a set on disk need not fit in memory."""
    classes = _class_names(splits[names.TRAIN])
    classes = classes and list(dict.fromkeys(chain(classes, *map(_class_names, splits.values()))))
    with zipfile.ZipFile(file, "w") as archive:

        def member(name: str) -> Any:
            return archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True)

        for split, part in splits.items():
            first, columns = np.asarray(next(_rows(part))[0]), defaultdict(list)
            with member(f"{split}_images") as stream:
                header = {"descr": first.dtype.str, "fortran_order": False, "shape": (length_of(part), *first.shape)}
                np.lib.format.write_array_header_1_0(stream, header)
                for row, (image, cells) in enumerate(_rows(part)):
                    if (image := np.asarray(image)).shape != first.shape or image.dtype != first.dtype:
                        raise InputError(
                            f"Row {row} of dataset has {image.dtype} values in the shape {image.shape}, and row 0 has "
                            f"{first.dtype} in {first.shape}. Give arrays of one shape and type, or Pillow images."
                        )
                    stream.write(image.tobytes())
                    for column, value in cells.items():
                        columns[column].append(value)
            if classes and (label := names.usual_column(list(columns), names.LABEL_COLUMNS)):
                # A split that lacks a class numbers the others in its own way.
                numbers = {str(own): classes.index(name) for own, name in enumerate(_class_names(part))}
                columns[label] = [numbers.get(as_text(value), value) for value in columns[label]]
            for column, values in columns.items():
                if column == "label" or not any(isinstance(value, list | dict) for value in values):
                    with member(f"{split}_{column}") as stream:
                        np.lib.format.write_array(stream, _as_array(values), allow_pickle=False)
        if classes:
            with member("classes") as stream:
                np.lib.format.write_array(stream, np.array(classes))


def _as_array(values: Sequence[Any]) -> np.ndarray:
    if any(isinstance(value, list) for value in values):
        if len({np.shape(value) for value in values}) > 1:
            raise InputError("dataset has images with several labels, and an image needs exactly one.")
        return np.array(values)
    return np.array(list(map(as_text, values)))


def _write_parquet(splits: Mapping[str, Any], folder: Path) -> None:
    folder.mkdir()
    for split, part in splits.items():
        tables = _embedded(part) if _is_table_of_files(part) else _encoded(part)
        first = next(tables)
        with parquet.ParquetWriter(folder / f"{split}.parquet", first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)


def _embedded(table: "Table") -> Iterator[pa.Table]:
    """With the images themselves, where the table has only their paths."""
    from datasets.table import embed_table_storage

    return map(embed_table_storage, table.with_format("arrow").iter(_ROWS_AT_ONCE))


def _encoded(part: Any) -> Iterator[pa.Table]:
    import datasets

    rows, classes, schema = _rows(part), _class_names(part), None
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        table = pa.Table.from_pylist([{**cells, "image": _lossless(image)} for image, cells in batch], schema)
        if schema is None:
            features = datasets.Features.from_arrow_schema(table.schema)
            if classes and "label" in features and pa.types.is_integer(table["label"].type):
                features["label"] = datasets.ClassLabel(names=classes)
            schema = features.arrow_schema
        yield table.cast(schema)


def _lossless(image: Any) -> bytes:
    if not isinstance(image, Image.Image):
        raise InputError(_MIXED)
    is_deep = image.mode.startswith(("I", "F"))
    image = image if is_deep or image.mode in ("L", "RGB") else image.convert("RGBA")
    image.save(stream := io.BytesIO(), "TIFF" if is_deep else "PNG", compress_level=1)
    return stream.getvalue()
