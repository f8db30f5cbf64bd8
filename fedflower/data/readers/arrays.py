"""NumPy's .npz files, with arrays such as train_images and train_labels, or x_train and y_train."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache as remembered
from pathlib import Path
from shutil import copyfileobj

import numpy as np

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import cache, names
from fedflower.data.account import Account
from fedflower.data.readers.assembly import Rows, assemble
from fedflower.data.readers.columns import read_columns
from fedflower.data.readers.sheets import Sheet, as_text
from fedflower.data.source import MAX_IMAGES, Encoded, Source, refuse_above

_CHANNELS = (1, 3, 4)
_IMAGE_NAMES = ("images", "image", "imgs", "img", "x", "data")
_LABEL_NAMES = ("y", "targets", "lbls")
_CLASS_LISTS = ("classes", "classnames", "labelnames", "targetnames")


def read_arrays(file: Path, scratch: Path, config: Config) -> Source:
    by_split: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    declared: list[str] = []
    for name, array in _unpacked(file, scratch).items():
        pieces = name.replace("-", "_").split("_")
        split = next((piece for piece in pieces if names.split_meant(piece)), "")
        column = "_".join(piece for piece in pieces if piece != split) or "images"
        if names.column_key(name) in _CLASS_LISTS and array.dtype.kind in "US" and len(set(array.flat)) == array.size:
            declared = list(map(as_text, array.ravel().tolist()))
        else:
            by_split[names.split_meant(split) or names.TRAIN][
                "labels" if column.lower() in _LABEL_NAMES else column
            ] = array
    images = {split: _take_images(file, split, arrays, config) for split, arrays in by_split.items()}
    sheets = [_sheet(file, split, len(images[split]), arrays, declared) for split, arrays in by_split.items()]
    sheets.sort(key=lambda sheet: sheet.split != names.TRAIN)
    account = Account(sum(sheet.length for sheet in sheets))
    refuse_above(MAX_IMAGES, account.rows, "images")
    if not account.rows:
        raise InputError(f"{file} holds no images. Save arrays such as train_images and train_labels in it.")
    cells = read_columns(sheets, "", account, config)
    # NumPy's usual whole numbers have 64 bits, even where they hold bytes.
    is_wide = all(each.dtype.kind in "ui" and each.itemsize > 2 for each in images.values())
    are_bytes = is_wide and all(each.min(initial=0) >= 0 and each.max(initial=0) <= 255 for each in images.values())
    kind = np.uint8 if are_bytes else None
    starts = np.cumsum([0, *(sheet.length for sheet in sheets)])

    def place(row: int) -> tuple[Sheet, int]:
        at = int(np.searchsorted(starts, row, side="right")) - 1
        return sheets[at], row - int(starts[at])

    def fetch(rows: Sequence[int]) -> list[Encoded]:
        return [np.array(images[sheet.split][row], dtype=kind, order="C") for sheet, row in map(place, rows)]

    def describe(row: int) -> str:
        sheet, own = place(row)
        return sheet.describe(own)

    rows = Rows(cells.labels, cells.splits, cells.clients, fetch, describe, cells.places, declared, groups=cells.groups)
    return assemble(rows, account, config, is_numbered=True)


def _unpacked(file: Path, scratch: Path) -> dict[str, np.ndarray]:
    """The arrays, mapped from disk, since `np.load` would read each whole."""
    arrays = {}
    try:
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            cache.require_space(scratch, sum(member.file_size for member in members))
            for number, member in enumerate(members):
                with archive.open(member) as packed, (unpacked := scratch / f"{number}.npy").open("wb") as target:
                    copyfileobj(packed, target)
                arrays[Path(member.filename).stem] = np.load(unpacked, mmap_mode="r", allow_pickle=False)
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, PermissionError) as error:
        raise InputError(
            f"Cannot read {file} as arrays of numbers or text: {error} Write it again with numpy.savez."
        ) from None
    return {name: array for name, array in arrays.items() if array.ndim}


def _take_images(file: Path, split: str, arrays: dict[str, np.ndarray], config: Config) -> np.ndarray:
    """The split's images, as N x H x W or N x H x W x C."""
    stacks = [name for name, array in arrays.items() if array.ndim > 2]
    if config.image_column:
        chosen: str | None = names.named_column("image-column", config.image_column, stacks)
    else:
        chosen = names.usual_column(stacks, _IMAGE_NAMES) or (stacks[0] if len(stacks) == 1 else None)
    if not chosen:
        raise InputError(
            f"Cannot tell which array of {file} holds the {split} images, which need the shape N x H x W or "
            f"N x H x W x 3. Set image-column to one of {names.listed(arrays)}."
        )
    images = arrays.pop(chosen)
    if images.ndim == 4 and images.shape[3] not in _CHANNELS and images.shape[1] in _CHANNELS:
        images = images.transpose(0, 2, 3, 1)
    if images.dtype.kind not in "uif" or (images.ndim > 3 and images.shape[3:] not in [(c,) for c in _CHANNELS]):
        raise InputError(
            f"The array {chosen!r} of {file} holds {images.dtype} values in the shape {images.shape}, so it is no "
            "stack of flat images. Give grey or RGB pictures, such as one slice of each volume."
        )
    return images[..., 0] if images.shape[3:] == (1,) else images


def _sheet(file: Path, split: str, length: int, arrays: Mapping[str, np.ndarray], classes: Sequence[str]) -> Sheet:
    def describe(row: int) -> str:
        return f"{file}, {split} row {row}"

    if "labels" in arrays and len(arrays["labels"]) != length:
        raise InputError(f"{file} has {length:,} {split} images, and {len(arrays['labels']):,} labels. Give each one.")

    @remembered
    def values(column: str) -> list[str]:
        cells = arrays[column].reshape(length, -1) if length else np.zeros((0, 1))
        if cells.shape[1] > 1:
            if (unclear := np.flatnonzero(((cells == 1).sum(axis=1) != 1) | ((cells != 0).sum(axis=1) != 1))).size:
                raise InputError(f"{describe(unclear[0])} has several labels or none, and an image needs exactly one.")
            cells = cells.argmax(axis=1)
        texts = list(map(as_text, cells.ravel().tolist()))
        named = dict(enumerate(classes)) if names.column_key(column) in names.LABEL_COLUMNS else {}
        return [named.get(int(text), text) if text.isdecimal() else text for text in texts]

    columns = [
        name
        for name, array in arrays.items()
        if len(array) == length and (array.size == length or (array.ndim == 2 and name in names.LABEL_COLUMNS))
    ]
    return Sheet(f"{file.name} ({split})", length, columns, values, describe, split)
