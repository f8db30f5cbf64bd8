"""Parquet files as tables, each with the split that its path says."""

import os
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from fedflower.base.errors import InputError
from fedflower.base.text import first_few
from fedflower.config import Config
from fedflower.data import cache, names
from fedflower.data.names import TRAIN
from fedflower.data.readers.arrow import NamedTable, quiet_datasets, read_tables
from fedflower.data.source import Source

_SHARD_NUMBER = re.compile(r"[-_. ]*\d+(-of-\d+)?(-[0-9a-f]{8,})?$")


class _Sign(NamedTuple):
    split: str | None
    is_whole_name: bool = False
    rest: tuple[str, ...] = ()
    """The path's other words."""
    conflict: str = ""


def read_parquet(files: Sequence[Path], root: Path, scratch: Path, config: Config) -> Source:
    import datasets

    relative = [file.relative_to(root).parts for file in files]
    shared = len(Path(os.path.commonpath([file.parent for file in files])).relative_to(root).parts)
    signs = [_sign(parts[shared:]) for parts in relative]
    if len({sign.split for sign in signs}) == 1 and not any(sign.conflict and len(files) > 1 for sign in signs):
        signs = [_Sign(None)] * len(files)
    cache.require_space(scratch, sum(file.stat().st_size for file in files))
    tables = []
    for (sign, constants), group in groupby(range(len(files)), lambda at: (signs[at], _folder_columns(relative[at]))):
        members = list(group)
        name = first_few(("/".join(relative[at]) for at in members), 1)
        paths = _plain_names([str(files[at]) for at in members], scratch / f"links-{members[0]}")
        try:
            with quiet_datasets(progress=False):
                table = datasets.Dataset.from_parquet(paths, cache_dir=str(scratch)) if _has_rows(paths) else None
        except Exception as error:  # pyarrow and datasets raise many types on damaged files
            raise InputError(
                f"Cannot read {root / name} as Parquet: {error.__cause__ or error}. Write or download it again."
            ) from None
        if table is not None:
            tables.append(NamedTable(name, table, sign.split or TRAIN, _doubt(name, sign, set(signs)), constants))
    if not tables:
        raise InputError(f"{files[0] if len(files) == 1 else root} has no rows. Write or download it again.")
    return read_tables(tables, str(root), config, root)


def _has_rows(paths: Sequence[str]) -> bool:
    from pyarrow import parquet

    return any(parquet.read_metadata(path).num_rows for path in paths)


def _folder_columns(parts: Sequence[str]) -> dict[str, str]:
    """Spark and pandas move a partitioned column out of the files, into folders named COLUMN=VALUE."""
    pairs = (part.split("=", 1) for part in parts[:-1] if "=" in part)
    return {column: unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for column, value in pairs}


def _sign(parts: Sequence[str]) -> _Sign:
    """A folder or a file that is named for a split outweighs a word within a longer name."""
    pieces = [*(part for part in parts[:-1] if "=" not in part), parts[-1].split(".")[0]]
    if any(names.says_unlabelled(_SHARD_NUMBER.sub("", piece)) for piece in pieces):
        return _Sign(names.UNLABELLED, True)
    whole = [split for piece in pieces if (split := names.split_meant(_SHARD_NUMBER.sub("", piece)))]
    pieces[-1] = _SHARD_NUMBER.sub("", parts[-1].rpartition(".")[0])
    words = [word for piece in pieces for word in names.words(piece)]
    found = whole or [split for word in words if (split := names.split_meant(word))]
    if not found:
        return _Sign(None, rest=tuple(words))
    if not whole:
        del words[max(at for at, word in enumerate(words) if names.split_meant(word))]
    conflict = " and ".join(dict.fromkeys(found)) if len(set(found)) > 1 else ""
    return _Sign(found[-1], bool(whole), () if whole else tuple(words), conflict)


def _doubt(name: str, sign: _Sign, signs: set[_Sign]) -> str:
    """Why the path alone does not settle the split."""
    remedy = "Rename it, sort the files into train and test folders, or add a split column."
    trains = [other for other in signs if other.split in (TRAIN, None)]
    if not trains:
        return f"{name} and the files beside it are all test or validation files. Add training files, or name one file."
    # As in site_train and site_test, where only that word differs.
    is_paired = not sign.is_whole_name and any(o.rest == sign.rest and o.split != sign.split for o in signs)
    if sign.conflict and not is_paired:
        return f"The path {name} says both {sign.conflict}. {remedy}"
    if sign.split in (TRAIN, None) or sign.is_whole_name or is_paired:
        return ""
    has_clearer = any(other.split == sign.split and other.is_whole_name for other in signs)
    is_plain = all(map(names.is_filler, sign.rest))
    if not is_plain and (has_clearer or all(other.split is None for other in trains)):
        return (
            f"{name} may be {sign.split} data, or only have that word in its name. {remedy} "
            f"To score on it as it is, set test-split = {sign.split}."
        )
    return ""


def _plain_names(paths: Sequence[str], folder: Path) -> list[Any]:
    """Links to the files, since the library reads brackets, stars and `::` in a path as patterns."""
    if not any(re.search(r"[\[\]*?]|::", path) for path in paths):
        return list(paths)
    folder.mkdir()
    links = [folder / f"{number}.parquet" for number in range(len(paths))]
    for link, path in zip(links, paths, strict=True):
        link.symlink_to(path)
    return list(map(str, links))
