"""Reads a CSV of file, label and optionally client and split, as a person or a spreadsheet saves it."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import names
from fedflower.data.account import Account
from fedflower.data.class_names import class_key
from fedflower.data.names import TRAIN, listed
from fedflower.data.readers.assembly import Rows
from fedflower.data.readers.columns import Cells, is_row_number, read_columns
from fedflower.data.readers.image_finder import ImageFinder, has_image_suffix
from fedflower.data.readers.sheets import Sheet, training_sheet
from fedflower.data.readers.table_header import TextSheet, read_sheet
from fedflower.data.source import ImageFile

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
_LEAST_CONFIDENCE = 0.1  # chardet garbles short names at up to half of this
_SAMPLE_ROWS = 100
# What spreadsheets and pandas write for a missing value. `none` and `NA` can be real classes.
_MISSING = re.compile(r"nan|-?inf|#?n/a|<na>|#[a-z/0]+[!?]", re.IGNORECASE)


class LabelTable(NamedTuple):
    """A file, with the split and the client that its name or its folder says."""

    file: Path
    split: str = TRAIN
    client: str = ""


def read_label_tables(tables: Sequence[LabelTable], account: Account, config: Config) -> tuple[list[ImageFile], Rows]:
    root = Path(os.path.commonpath([table.file.parent for table in tables]))
    by_folder = {folder: _finder(folder, config) for folder in {table.file.parent for table in tables}}
    finders = [by_folder[table.file.parent] for table in tables]
    read = [
        read_sheet(table.file, str(table.file.relative_to(root)), table.split, finder, account, config)
        for table, finder in zip(tables, finders, strict=True)
    ]
    sheets = [_with_client(each.sheet, table.client) for each, table in zip(read, tables, strict=True)]
    main = training_sheet(sheets)
    finder = finders[sheets.index(main)]
    image_column = _image_column(main, finder, config)
    cells = read_columns(sheets, image_column, account, config)
    _check_unnamed_columns(main, image_column, cells, account, config)

    paths: list[Path] = []
    for sheet, finder in zip(sheets, finders, strict=True):
        column = image_column if image_column in sheet.columns else _image_column(sheet, finder, config)
        written = [_filled(sheet, row, cell, "file") for row, cell in enumerate(sheet.values(column))]
        own_splits = cells.splits[len(paths) : len(paths) + sheet.length]
        paths += finder.locate(written, own_splits if cells.split_column else [_split_by_name(sheet)] * sheet.length)
    top = root if len(by_folder) > 1 else finder.folder
    account.take("image folders", listed(sorted({os.path.relpath(place, top) for place in {p.parent for p in paths}})))
    if not (cells.split_column or config.split_column or _split_by_name(main) or len({t.split for t in tables}) > 1):
        cells = _with_splits_of_folders(cells, paths, main, account)

    files = _distinct_files(sheets, paths, cells, account, config.missing_labels)
    for each in read:
        _check_encoding(each, files, account, config)
    return files, Rows(
        labels=[file.label for file in files],
        splits=[file.split for file in files],
        clients=None if cells.clients is None else [file.client for file in files],
        fetch=lambda rows: [files[row].path for row in rows],
        describe=lambda row: str(files[row].path),
        places=cells.places,
        groups=[file.group for file in files] if cells.groups else None,
    )


def _finder(table_folder: Path, config: Config) -> ImageFinder:
    if not (folder := table_folder / os.path.expanduser(config.image_folder)).is_dir():
        raise InputError(f"image-folder: {folder} is not a folder. Give its path from the table's own folder.")
    return ImageFinder(folder)


def _with_client(sheet: Sheet, client: str) -> Sheet:
    if not client or names.usual_column(sheet.columns, ["client"]):
        return sheet
    return replace(
        sheet,
        columns=[*sheet.columns, "client"],
        values=lambda name: [client] * sheet.length if name == "client" else sheet.values(name),
    )


def _check_encoding(read: TextSheet, files: Sequence[ImageFile], account: Account, config: Config) -> None:
    if not read.encoding:
        return
    sheet, classes = read.sheet, names.number_names(file.label for file in files if file.label)[0]
    doubtful = sorted(name for name in {*classes, *(file.client for file in files)} if not name.isascii())
    if doubtful and read.confidence < _LEAST_CONFIDENCE and not config.keeps_first_rules:
        raise InputError(
            f"{sheet.name} is not Unicode, and has too little text to tell its encoding. As {read.encoding}, it has "
            f"{listed(doubtful, limit=5)}. Save it as UTF-8, or set table-encoding, for example to cp1252 for Western "
            "Europe, cp1250, cp1251, shift_jis or gbk."
        )
    account.notes.append(
        f"{sheet.name} is not Unicode, and was read as {read.encoding}. That gives the classes "
        f"{listed(classes, limit=20)}. If they look wrong, save it as UTF-8, or set table-encoding."
    )


def _split_by_name(sheet: Sheet) -> str | None:
    splits = names.splits_in(Path(sheet.name).stem)
    return splits.pop() if len(splits) == 1 else None


def _image_column(sheet: Sheet, finder: ImageFinder, config: Config) -> str:
    if config.image_column:
        return names.named_column("image-column", config.image_column, sheet.columns)
    samples = {name: list(filter(None, sheet.values(name)[:_SAMPLE_ROWS])) for name in sheet.columns}

    def holds_ids(name: str) -> bool:
        cells = samples[name]
        return 2 * len(set(cells)) > len(cells) and 2 * sum(map(finder.knows, cells)) > len(cells)

    by_name = names.usual_column(sheet.columns, (*names.IMAGE_COLUMNS, "imageid"))
    fitting = [name for name, cells in samples.items() if any(map(has_image_suffix, cells))]
    if usual := names.usual_column(fitting, names.IMAGE_COLUMNS):
        return usual
    if by_name and not fitting:
        return by_name
    if by_name and by_name not in fitting and holds_ids(by_name):  # ids beside a column of masks, say
        stems = [Path(cell.replace("\\", "/")).stem for cell in samples[fitting[0]]]
        fitting += [] if stems == samples[by_name] else [by_name]
    if not fitting:
        fitting = list(
            filter(holds_ids, (name for name in samples if names.column_key(name) not in names.LABEL_COLUMNS))
        )
        if len(fitting) > 1 and len(sheet.unnamed) < len(sheet.columns):  # row numbers fit numbered files too
            fitting = [name for name in fitting if name not in sheet.unnamed]
        # Beside another column that fits, a plain `id` may only number the rows.
        telling = [key for key in names.ID_COLUMNS if not fitting or key != "id"]
        if len(fitting) != 1 and (ids := names.usual_column(fitting or sheet.columns, telling)):
            return ids
    if len(fitting) == 1:
        return fitting[0]
    raise InputError(
        f"Cannot tell which column of {sheet.name} names the images. Set image-column to one of "
        f"{listed(fitting or sheet.columns)}, and image-folder if they do not lie below {finder.folder}."
    )


def _check_unnamed_columns(sheet: Sheet, image_column: str, cells: Cells, account: Account, config: Config) -> None:
    """Cells without a header may be the rest of a label that holds the delimiter."""
    for name in sheet.unnamed:
        if name in (image_column, cells.label_column, cells.split_column) or is_row_number(sheet, name):
            continue
        filled = [bool(cell) for cell, split in zip(sheet.values(name), cells.splits, strict=False) if split == TRAIN]
        if len(sheet.unnamed) < len(sheet.columns):
            account.notes.append(f"In {sheet.name}, {name} has cells but no header.")
        elif any(filled) and not all(filled) and not config.label_column:
            raise InputError(
                f"{sheet.describe(next(row for row, cell in enumerate(sheet.values(name)) if cell))} has a cell in "
                f"{name}, which other lines lack. It may be a client or the rest of the label. Put quotes around the "
                "label, add a header, or set label-column."
            )


def _with_splits_of_folders(cells: Cells, paths: Sequence[Path], sheet: Sheet, account: Account) -> Cells:
    """A table that names no split may still list the images of a train and a test folder."""
    folders = {path.parent for path in paths}
    shared = len(Path(os.path.commonpath(folders)).parts)
    named = {folder: next(filter(names.split_of_folder, folder.parts[shared:]), "") for folder in folders}
    splits = [names.split_of_folder(named[path.parent]) for path in paths]
    are_classes = all(names.split_named(label) for label, split in zip(cells.labels, splits, strict=True) if split)
    if TRAIN not in splits or set(splits) <= {TRAIN, None} or are_classes:
        return cells
    places = defaultdict(list)
    for name in sorted(set(named.values())):
        places[names.split_of_folder(name) or TRAIN].append(f"{sheet.name} where the folder is {name or 'another'}")
    account.notes.append(
        f"{sheet.name} has no split column, so the folders {listed(sorted(set(named.values()) - {''}))} of its images "
        "say the split. split-column = none turns that off."
    )
    return cells._replace(splits=[split or TRAIN for split in splits], places=places)


def _distinct_files(
    sheets: Sequence[Sheet], paths: Sequence[Path], cells: Cells, account: Account, missing_labels: str
) -> list[ImageFile]:
    rows = ((sheet, row) for sheet in sheets for row in range(sheet.length))
    clients, marks = cells.clients or [""] * len(paths), names.folded_list(missing_labels)
    files: dict[tuple[Path, str], tuple[Sheet, int, ImageFile]] = {}
    columns = paths, cells.labels, cells.splits, clients, cells.groups or [""] * len(paths)
    for (sheet, row), path, label, split, client, group in zip(rows, *columns, strict=True):
        trains = split == TRAIN
        if not (marks and names.fold(label) in marks):
            label = _filled(sheet, row, label, "label", trains)
        client = _filled(sheet, row, client, "client", trains and cells.clients is not None)
        file = ImageFile(path, _whole_number(label), split, _whole_number(client), group)
        key = path, file.client if trains else ""
        if key not in files:
            files[key] = sheet, row, file
            continue
        first_sheet, first_row, earlier = files[key]
        if (class_key(earlier.label), earlier.split) != (class_key(file.label), file.split):
            first, second = first_sheet.describe(first_row), sheet.describe(row)
            if first_sheet is sheet:
                first, second = first.replace(", line ", ": lines "), second.rpartition(" ")[2]
            raise InputError(f"{first} and {second} disagree about {path.name}. Keep one.")
        if earlier.client != file.client:  # a test image that several clients list is no one's own
            files[key] = first_sheet, first_row, earlier._replace(client="")
        account.leave_out(sheet.describe(row), "repeats an earlier line")
    # Sorted, so that sorting the sheet changes neither the held-out share nor the clients' split.
    return sorted(file for _, _, file in files.values())


def _filled(sheet: Sheet, row: int, cell: str, what: str, is_needed: bool = True) -> str:
    if not cell or _MISSING.fullmatch(cell):
        if not is_needed:
            return ""
        found = f", only {cell!r}" if cell else ""
        raise InputError(f"{sheet.describe(row)} has no {what}{found}. Fill it in, or remove the line.")
    if re.search(r"[\x00-\x1f]", cell):
        raise InputError(
            f"{sheet.describe(row)}: the {what} {cell[:60]!r} holds a line break or a control character. "
            "Remove it, or close the open quote."
        )
    return cell


def _whole_number(name: str) -> str:
    """Spreadsheets and pandas write the class 3 as 3.0, 3,0 or 3E+00."""
    if re.fullmatch(r"\d([.,]\d+)?E\+0\d", name, re.IGNORECASE):
        number = float(name.replace(",", "."))
        return str(int(number)) if number.is_integer() else name
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", name)
