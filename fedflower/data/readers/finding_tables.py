"""Which of a folder's tables hold the labels of its images."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import names
from fedflower.data.files import Listing, Parts
from fedflower.data.readers.folders import names_classes
from fedflower.data.readers.label_table import LabelTable

SUFFIXES = (".csv", ".tsv", ".jsonl")
_USUAL_NAMES = ("labels", "metadata", "_classes")
_HEADER_BYTES = 2**12


def label_tables(listing: Listing, image_folders: set[Parts], config: Config) -> list[LabelTable]:
    """There are none where the folders name the classes."""
    tables = listing.ending_in(SUFFIXES[:2] if config.keeps_first_rules else SUFFIXES)
    is_sorted = names_classes(image_folders - {()} if len(image_folders) > 2 else image_folders)
    on_top = _on_top([listing.root / parts[0] for parts in tables if len(parts) == 1], is_sorted)
    return on_top or (
        [] if config.keeps_first_rules else _with_their_images(listing.root, tables, image_folders, config)
    )


def _on_top(tables: list[Path], is_sorted: bool) -> list[LabelTable]:
    plain = [table for table in tables if table.name.lower() in ("labels.csv", "labels.tsv")]
    if not plain and not is_sorted:
        plain = [table for table in tables if "submission" not in table.stem.lower()]
        plain = [table for table in plain if table.suffix.lower() != ".jsonl"] or plain
        named = {table: splits.pop() for table in plain if len(splits := names.splits_in(table.stem)) == 1}
        if len(plain) > 1 and names.TRAIN in named.values() and len(set(named.values())) == len(named):
            return sorted(map(LabelTable, named, named.values()), key=lambda table: table.split != names.TRAIN)
    return list(map(LabelTable, _at_most_one(plain)))


def _with_their_images(
    root: Path, tables: Sequence[Parts], image_folders: set[Parts], config: Config
) -> list[LabelTable]:
    """A table in the folder of each split or site, as in train/metadata.csv."""
    by_folder: dict[Parts, list[Path]] = defaultdict(list)
    for parts in (parts for parts in tables if len(parts) > 1):
        by_folder[parts[:-1]].append(root.joinpath(*parts))
    below: dict[Parts, set[Parts]] = defaultdict(set)
    for folder in image_folders:
        below[next((folder[:end] for end in range(len(folder), 0, -1) if folder[:end] in by_folder), ())].add(folder)
    strays = below.pop((), set()) - {()}
    if not below or any(map(names_classes, below.values())):
        return []
    if not all(_split_of(folder) != names.TRAIN for folder in strays):
        return []
    shared = next((at for at, level in enumerate(zip(*below, strict=False)) if len(set(level)) > 1), None)
    found = []
    for folder in sorted(below):
        usual = [table for table in by_folder[folder] if table.stem.lower() in _USUAL_NAMES] or by_folder[folder]
        site = "" if shared is None else next((name for name in folder[shared:] if not names.split_of_folder(name)), "")
        # Class folders can have tables too, of captions for example.
        if site and not config.label_column and not any(map(_names_a_label, usual)):
            return []
        found += [LabelTable(table, _split_of(folder), site) for table in _at_most_one(usual)]
    return sorted(found, key=lambda table: table.split != names.TRAIN)


def _split_of(folder: Parts) -> str:
    return next(filter(None, (names.split_of_folder(name) or names.split_meant(name) for name in folder)), names.TRAIN)


def _names_a_label(table: Path) -> bool:
    with table.open("rb") as stream:
        start = stream.read(_HEADER_BYTES).replace(b"\0", b"").decode("latin-1")
    return table.stem.lower() in ("labels", "_classes") or bool(
        names.usual_column(re.findall(r"\w+", start), names.LABEL_COLUMNS)
    )


def _at_most_one(tables: list[Path]) -> list[Path]:
    if len(tables) > 1:
        raise InputError(
            f"{tables[0].parent} has several tables: {', '.join(table.name for table in tables)}. Set dataset to one."
        )
    return tables
