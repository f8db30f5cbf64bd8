"""Opens the data set that a config names, decoding it first if the cache lacks it."""

import errno
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedflower.base.errors import InputError, RunError
from fedflower.base.text import counted
from fedflower.config import Config
from fedflower.config.keys.data import FULL_RANGE
from fedflower.data import cache
from fedflower.data.dataset import Dataset, fingerprint_of
from fedflower.data.origins import Origin, find_origin

_LISTED_IMAGES = 50


def with_stored_range(config: Config, info: Mapping[str, Any]) -> Config:
    """The config that reads images as a stored run did. `info` is its run.json; older ones record no range."""
    return config.replace(pixel_range=info.get("pixel_range", FULL_RANGE))


def load_dataset(config: Config, is_part: bool = False) -> Dataset:
    """With `is_part` these are only some of a run's images, such as one device's, and may not choose a scaling."""
    origin = find_origin(config)
    folder = _entry_folder(origin, config)
    # Only a source without a test split of its own depends on the share.
    held_out_folder = folder.with_name(f"{folder.name}-{fingerprint_of(float(config.test_share))[:6]}")

    def open_either() -> cache.Entry | None:
        return cache.open_entry(folder, origin.stamp) or cache.open_entry(held_out_folder, origin.stamp)

    if (entry := open_either()) is None:
        with cache.locked(folder):
            if (entry := open_either()) is None:
                _build(origin, config, folder, held_out_folder)
                entry = open_either()
    if entry is None:
        raise RunError(f"The cache in {folder.parent} does not read back. Set FEDFLOWER_CACHE to another disk.")
    if entry.unreadable and not config.skip_unreadable:
        raise InputError(_list_unreadable(entry.unreadable))
    return entry.dataset


def _entry_folder(origin: Origin, config: Config) -> Path:
    options = config.image_size, config.image_column, config.label_column, config.partition == "natural"
    readable = re.sub(r"[^A-Za-z0-9]+", "-", Path(origin.name).name)[:40].strip("-") or "data"
    key = fingerprint_of(cache.FORMAT_VERSION, origin.name, options)[:16]
    return cache.cache_folder() / "datasets" / f"{readable}-{key}"


def _build(origin: Origin, config: Config, folder: Path, held_out_folder: Path) -> None:
    from fedflower.data.building import write_arrays

    try:
        with cache.staging(folder) as partial:
            arrays, scratch = partial / "arrays", partial / "scratch"
            arrays.mkdir()
            scratch.mkdir()
            source = origin.read(scratch)
            contents = write_arrays(source, arrays, config.image_size, config.test_share)
            cache.commit(arrays, folder if source.test else held_out_folder, contents, origin.stamp)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(f"The disk of {folder.parent} is full. Free some space, or set FEDFLOWER_CACHE.") from None


def _list_unreadable(images: list[str]) -> str:
    lines = images[:_LISTED_IMAGES]
    if len(images) > len(lines):
        lines.append(f"and {len(images) - len(lines):,} more")
    listed = "".join(f"\n  {line}" for line in lines)
    count = counted(len(images), "image")
    return f"{count} cannot be read:{listed}\nMend or remove them, or set skip-unreadable = true."
