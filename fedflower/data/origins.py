"""Tells what the `dataset` key names, without reading any image."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedflower.base.errors import InputError, did_you_mean
from fedflower.config import DEVICE_DATA, Config
from fedflower.data.arrow import read_parquet
from fedflower.data.digits import read_digits
from fedflower.data.files import IMAGE_SUFFIXES, Listing, list_folder, stamp_of
from fedflower.data.folders import read_folders
from fedflower.data.hub import read_hub
from fedflower.data.label_table import TABLE_SUFFIXES, read_label_table
from fedflower.data.source import Source, source_of_files

_HUB_ALIASES = {"cifar10": "uoft-cs/cifar10"}
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?", re.ASCII)
_PARQUET_SUFFIXES = (".parquet", ".pq")


@dataclass(frozen=True)
class Origin:
    name: str
    stamp: str
    """Changes whenever a local source does."""
    read: Callable[[Path], Source]
    """Takes a scratch folder that outlives the decoding."""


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
    if _HUB_ID.fullmatch(name) and not name.lower().endswith((*TABLE_SUFFIXES, *_PARQUET_SUFFIXES)):
        hub_id = _HUB_ALIASES.get(name, name)
        return Origin(hub_id, "", lambda _: read_hub(hub_id, config))
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    raise InputError(
        f"dataset: {path.absolute()} does not exist.{did_you_mean(path.name, siblings)} "
        "Give an image folder, a CSV, Parquet files, a Hub id, cifar10 or digits."
    )


def _local_origin(path: Path, config: Config) -> Origin:
    if path.is_dir():
        return _folder_origin(list_folder(path), config)
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        return _parquet_origin(path, [path], path.parent, config)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return _table_origin(path, config)
    raise InputError(
        f"dataset: {path} is not a folder, a CSV or a Parquet file. Unpack an archive first; save a spreadsheet as CSV."
    )


def _folder_origin(listing: Listing, config: Config) -> Origin:
    root, images = listing.root, listing.ending_in(IMAGE_SUFFIXES)
    # Images in at most one folder are not sorted into classes, so the labels must be in a table.
    is_sorted = len({parts[:-1] for parts in images}) > 1
    if not is_sorted and (parquet := listing.ending_in(_PARQUET_SUFFIXES)):
        return _parquet_origin(root, [root.joinpath(*parts) for parts in parquet], root, config)
    tables = [root / parts[0] for parts in listing.ending_in((".csv", ".tsv")) if len(parts) == 1]
    if is_sorted or len(tables) > 1:
        tables = [table for table in tables if table.stem.lower() == "labels"] or ([] if is_sorted else tables)
    if len(tables) > 1:
        raise InputError(f"{root} has several tables: {', '.join(table.name for table in tables)}. Set dataset to one.")
    if tables:
        return _table_origin(tables[0], config)
    natural = config.partition == "natural"
    stamp = stamp_of((os.path.join(root, *parts) for parts in images), listing.folders)
    return Origin(str(root), stamp, lambda _: read_folders(listing, natural))


def _parquet_origin(path: Path, files: list[Path], root: Path, config: Config) -> Origin:
    return Origin(str(path), stamp_of(files), lambda scratch: read_parquet(files, root, scratch, config))


def _table_origin(table: Path, config: Config) -> Origin:
    files = read_label_table(table, config)
    clients = [file.client for file in files if file.client] if config.partition == "natural" else None
    stamp = stamp_of((file.path for file in files), [file[1:] for file in files])
    return Origin(str(table), stamp, lambda _: source_of_files(files, clients))
