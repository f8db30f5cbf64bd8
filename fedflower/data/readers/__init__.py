"""A reader for each format. Each gives an `Origin`, whose `read` yields labelled images that are not yet decoded."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedflower.base.errors import InputError, did_you_mean
from fedflower.config import DEVICE_DATA, Config
from fedflower.data import names
from fedflower.data.account import Account
from fedflower.data.files import IMAGE_SUFFIXES, Listing, list_folder, stamp_of
from fedflower.data.readers.arrays import read_arrays
from fedflower.data.readers.assembly import assemble
from fedflower.data.readers.digits import read_digits
from fedflower.data.readers.finding_tables import SUFFIXES, label_tables
from fedflower.data.readers.folders import folder_rows
from fedflower.data.readers.hub import read_hub
from fedflower.data.readers.label_table import TABLE_SUFFIXES, LabelTable, read_label_tables
from fedflower.data.readers.parquet import read_parquet
from fedflower.data.readers.table_header import SPACED_LABELS
from fedflower.data.source import Source

_HUB_ALIASES = {"cifar10": "uoft-cs/cifar10"}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+(@[\w./-]+)?|@[\w./-]+(:[\w.-]+)?)?", re.ASCII)
_PARQUET_SUFFIXES = (".parquet", ".pq")


@dataclass(frozen=True)
class Origin:
    name: str
    stamp: str
    """Changes whenever a local source does."""
    read: Callable[[Path], Source]
    """Takes a scratch folder that outlives the decoding."""
    class_folders: Listing | None = None
    """Given where folders name the classes."""
    may_name_owners: bool = True


def find_origin(config: Config) -> Origin:
    name = config.dataset
    if name == DEVICE_DATA:
        raise InputError("dataset = devices leaves the data on the devices. Set dataset to one device's path here.")
    if name == "digits":
        if config.partition == "natural":
            raise InputError("digits has no clients of its own. Set partition to dirichlet, labels or iid.")
        return Origin(name, "", lambda _: read_digits())
    path = Path(os.path.expanduser(name))
    if name not in _HUB_ALIASES and os.path.exists(path):
        return _local_origin(path.resolve(), config)
    if _HUB_ID.fullmatch(name) and not name.lower().endswith((*TABLE_SUFFIXES, *_PARQUET_SUFFIXES, ".npz")):
        alias, at, revision = name.partition("@")
        hub_id = _HUB_ALIASES.get(alias, alias) + at + revision
        return Origin(hub_id, "", lambda _: read_hub(hub_id, config))
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    raise InputError(
        f"dataset: {path.absolute()} does not exist.{did_you_mean(path.name, siblings)} "
        "Give an image folder, a CSV, Parquet files, an .npz file, a Hub id, cifar10 or digits."
    )


def _local_origin(path: Path, config: Config) -> Origin:
    if path.is_dir():
        return _folder_origin(list_folder(path), config)
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        return _parquet_origin(path, [path], path.parent, config)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return _table_origin(path, [LabelTable(path)], config)
    if path.suffix.lower() == ".npz":
        return _array_origin(path, config)
    raise InputError(
        f"dataset: {path} is not a folder, a CSV, a Parquet or an .npz file. "
        "Unpack an archive first; save a spreadsheet as CSV."
    )


def _folder_origin(listing: Listing, config: Config) -> Origin:
    root, images = listing.root, listing.ending_in(IMAGE_SUFFIXES)
    # Where the folders name no classes, the labels must be in a table.
    folders = {parts[:-1] for parts in images}
    if len(folders) < 2 and (parquet := listing.ending_in(_PARQUET_SUFFIXES)):
        return _parquet_origin(root, [root.joinpath(*parts) for parts in parquet], root, config)
    if not images and (arrays := listing.ending_in([".npz"])):
        if len(arrays) > 1:
            raise InputError(
                f"{root} has several .npz files: {names.listed(parts[-1] for parts in arrays)}. Set dataset to one."
            )
        return _array_origin(root.joinpath(*arrays[0]), config)
    beside = [
        root.joinpath(*parts)
        for parts in listing.ending_in(SUFFIXES)
        if len(parts) == 1 or names.split_named(parts[-2])
    ]
    if tables := label_tables(listing, folders, config):
        return _table_origin(root, tables, config, listing, beside)
    stamp = stamp_of((os.path.join(root, *parts) for parts in images), listing.folders, beside)

    def read(_: Path) -> Source:
        account = Account()
        _name_unused(beside, "The folders name the classes", account)
        rows = folder_rows(listing, config.partition == "natural", account, config)
        return assemble(rows, account, config)

    return Origin(str(root), stamp, read, listing)


def _array_origin(file: Path, config: Config) -> Origin:
    return Origin(str(file), stamp_of([file]), lambda scratch: read_arrays(file, scratch, config))


def _parquet_origin(path: Path, files: list[Path], root: Path, config: Config) -> Origin:
    return Origin(str(path), stamp_of(files), lambda scratch: read_parquet(files, root, scratch, config))


def _table_origin(
    path: Path, tables: list[LabelTable], config: Config, listing: Listing | None = None, beside: Sequence[Path] = ()
) -> Origin:
    account = Account()
    files, rows = read_label_tables(tables, account, config)
    used = names.listed(table.file.name for table in tables)
    _name_unused(
        [file for file in beside if all(file != table.file for table in tables)],
        f"The labels come from {used}",
        account,
    )
    if listing:
        named = {os.path.normpath(file.path) for file in files}
        found = (os.path.join(listing.root, *parts) for parts in listing.ending_in(IMAGE_SUFFIXES))
        if unnamed := [image for image in found if image not in named]:
            account.take("unused images", f"{len(unnamed):,} that no table names, such as {unnamed[0]}")
    stamp = stamp_of((file.path for file in files), [file[1:] for file in files], account)
    return Origin(str(path), stamp, lambda _: assemble(rows, account, config), None, SPACED_LABELS not in account.taken)


def _name_unused(tables: Sequence[Path], instead: str, account: Account) -> None:
    if unused := names.listed(table.name for table in tables):
        account.take("unused tables", unused)
        account.notes.append(f"{instead}, and nothing is read from {unused}. To read a table, set dataset to it.")
