"""Opens the data set that a config names, decoding it first if the cache lacks it."""

import errno
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from fedflower.base.errors import InputError, RunError
from fedflower.base.text import counted, first_few
from fedflower.config import Config
from fedflower.config.catalogue import keys_where
from fedflower.config.keys.data import AUTO_RANGE, FULL_RANGE, NONE
from fedflower.data import cache
from fedflower.data.dataset import Dataset, fingerprint_of
from fedflower.data.looks import with_looks
from fedflower.data.pixels import USUAL_RANGES
from fedflower.data.readers import Origin, find_origin

READING_KEYS = keys_where(lambda key: key.reads_data)
_LISTED_IMAGES = 50


def with_stored_range(config: Config, info: Mapping[str, Any]) -> Config:
    """The config that reads images as a stored run did. `info` is its run.json."""
    config = config.replace(**{key: info[key] for key in ("image_size", "input_size") if key in info})
    if "pixel_range" in info:
        return config.replace(pixel_range=info["pixel_range"])
    # Runs that record no range were read without these keys, in the way that these values say.
    return config.replace(
        pixel_range=FULL_RANGE,
        missing_labels=config.missing_labels or NONE,
        table_encoding=config.table_encoding or "cp1252",
    )


def load_dataset(config: Config, is_part: bool = False) -> Dataset:
    """With `is_part` these are only some of a run's images, such as one device's, and may not choose a scaling."""
    return with_looks(config, plain_dataset(config, is_part))


def plain_dataset(config: Config, is_part: bool = False) -> Dataset:
    """The images without `feature-skew`, which needs to know the clients."""
    origin = find_origin(config)
    entry = _open_alike(origin, config) or _decode(origin, config)
    if entry.unreadable and not config.skip_unreadable:
        raise InputError(_list_unreadable(entry.unreadable))
    dataset = entry.dataset
    if config.pixel_range != AUTO_RANGE:
        return replace(dataset, pixel_range=config.pixel_range)
    if is_part and dataset.pixel_range not in USUAL_RANGES:
        raise InputError(
            f"{config.dataset} has 16-bit or float images that span {dataset.pixel_range}, and all of a run's images "
            "must share one scaling. Set pixel-range to the values for black and white everywhere, as LOW,HIGH."
        )
    return dataset


def cached_dataset(config: Config) -> Dataset | None:
    entry = _open_alike(find_origin(config), config)
    return entry.dataset if entry else None


def _open_alike(origin: Origin, config: Config) -> cache.Entry | None:
    """A run's workers and its evaluation name the range and the size that were chosen, and need no second copy."""
    sizes: list[dict[str, int]] = [{}, {"image_size": 0}, {"image_size": 0, "input_size": 0}]
    for pixel_range, size in product(
        dict.fromkeys([AUTO_RANGE, config.pixel_range]), sizes if config.image_size else [{}]
    ):
        if entry := _open(origin, config.replace(pixel_range=pixel_range, **size)):
            has_range = config.pixel_range == pixel_range or entry.dataset.pixel_range in (
                AUTO_RANGE,
                config.pixel_range,
            )
            if has_range and config.image_size in (0, entry.dataset.image_size):
                return entry
    return None


def _entry_folders(origin: Origin, config: Config) -> tuple[Path, Path]:
    """The entries for a source with a test split and for one without, since only the second depends on the share."""
    values = config.to_dict()
    reading = {name: values[name] for name in READING_KEYS if name not in ("partition", "skip-unreadable")}
    size = config.image_size or (f"for {config.input_size}" if config.input_size else 0)
    options = size, config.partition == "natural", reading
    readable = re.sub(r"[^A-Za-z0-9]+", "-", Path(origin.name).name)[:40].strip("-") or "data"
    name = f"{readable}-{fingerprint_of(cache.FORMAT_VERSION, origin.name, options)[:16]}"
    parent = cache.cache_folder() / "datasets"
    return parent / name, parent / f"{name}-{fingerprint_of(float(config.test_share))[:6]}"


def _open(origin: Origin, config: Config) -> cache.Entry | None:
    folder, held_out_folder = _entry_folders(origin, config)
    return cache.open_entry(folder, origin.stamp) or cache.open_entry(held_out_folder, origin.stamp)


def _decode(origin: Origin, config: Config) -> cache.Entry:
    folder, held_out_folder = _entry_folders(origin, config)
    with cache.locked(folder):
        if (entry := _open(origin, config)) is None:
            _build(origin, config, folder, held_out_folder)
            entry = _open(origin, config)
    if entry is None:
        raise RunError(f"The cache in {folder.parent} does not read back. Set FEDFLOWER_CACHE to another disk.")
    return entry


def _build(origin: Origin, config: Config, folder: Path, held_out_folder: Path) -> None:
    from fedflower.data.building import write_arrays
    from fedflower.data.sizes import choose_size

    try:
        with cache.staging(folder) as partial:
            arrays, scratch = partial / "arrays", partial / "scratch"
            arrays.mkdir()
            scratch.mkdir()
            source = origin.read(scratch)
            size = config.image_size or choose_size(source.train, config.input_size)
            contents = write_arrays(source, arrays, size, config)
            cache.commit(arrays, folder if source.test else held_out_folder, contents, origin.stamp)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(f"The disk of {folder.parent} is full. Free some space, or set FEDFLOWER_CACHE.") from None


def _list_unreadable(images: list[str]) -> str:
    listed = "\n  " + first_few(images, _LISTED_IMAGES, "\n  ")
    count = counted(len(images), "image")
    return f"{count} cannot be read:{listed}\nMend or remove them, or set skip-unreadable = true."
