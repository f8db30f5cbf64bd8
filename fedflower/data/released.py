"""Functions of earlier releases, on top of today's readers. `base.released` serves them at their old paths."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import names
from fedflower.data.account import Account
from fedflower.data.arrow import NamedTable, read_tables
from fedflower.data.assembly import Rows, assemble
from fedflower.data.files import Listing
from fedflower.data.folders import folder_rows
from fedflower.data.source import ImageFile, Source


def read_folders(listing: Listing, natural: bool) -> Source:
    account = Account()
    return assemble(folder_rows(listing, natural, account), account, Config())


def source_of_tables(tables: Mapping[str, Any], origin: str, config: Config, root: Path = Path()) -> Source:
    return read_tables([NamedTable(split, table, split) for split, table in tables.items()], origin, config, root)


def source_of_files(
    files: Sequence[ImageFile], clients: Sequence[str] | None, passed_over: Sequence[str] = ()
) -> Source:
    rows = Rows(
        labels=[file.label for file in files],
        splits=[file.split for file in files],
        clients=None if clients is None else [file.client for file in files],
        fetch=lambda rows: [files[row].path for row in rows],
        describe=lambda row: str(files[row].path),
        places={file.split: [file.split] for file in files},
        client_folders=clients or (),
    )
    return assemble(rows, Account(len(files) + len(passed_over), passed_over=list(passed_over)), Config())


def testing_split(splits: Collection[str]) -> str | None:
    return next((split for split in (names.TEST, names.VALIDATION) if split in splits), None)


def choose_column(key: str, chosen: str, columns: Sequence[str], usual: Sequence[str], fitting: Sequence[str]) -> str:
    if chosen:
        return names.named_column(key, chosen, columns)
    if found := names.usual_column(fitting, usual) or (fitting[0] if len(fitting) == 1 else None):
        return found
    raise InputError(f"Cannot tell which column is meant. Set {key} to one of {names.listed(columns, limit=50)}.")


def client_column(columns: Sequence[str], origin: object) -> str:
    if found := names.usual_column(columns, names.CLIENT_COLUMNS):
        return found
    raise InputError(f"partition = natural needs a column named client, and {origin} has only {names.listed(columns)}.")
