"""Builds a cache entry from a source: decodes it, and keeps its test images apart from all that is trained on."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from fedflower.base.errors import InputError
from fedflower.base.text import counted
from fedflower.config import Config
from fedflower.config.keys.data import AUTO_RANGE, FULL_RANGE
from fedflower.data import cache
from fedflower.data.account import COPY, SAME_GROUP, UNREADABLE
from fedflower.data.dataset import Reading
from fedflower.data.decode import Decoding, quiet_decoders
from fedflower.data.exact_shares import exact_test_share
from fedflower.data.holding_out import TEST_DRAW, held_out
from fedflower.data.image_file import DecodedSplit, decode_split
from fedflower.data.names import listed
from fedflower.data.pixels import SIXTEEN_BITS, choose_range
from fedflower.data.source import Source

_PIXELS_PER_PASS = 2**20
_NOTICEABLE_WORK = 100_000  # images times their side: about a second, and more for photos


def write_arrays(source: Source, folder: Path, size: int, config: Config) -> cache.EntryFacts:
    account, has_exact_shares = source.account, source.is_fixed or config.keeps_first_rules
    share = 0 if source.test else config.test_share
    count = len(source.train.labels) + (len(source.test.labels) if source.test else 0)
    cache.require_space(folder, int(count * (1 + share)) * (3 * size**2 + 32))
    if count * size > _NOTICEABLE_WORK and sys.stderr.isatty():
        print(f"Decoding {count:,} images into {cache.cache_folder()}, once.", file=sys.stderr)
    splits, pixel_range = _decoded(source, folder, Decoding(size, config.image_fit, config.pixel_range))
    train, unreadable = splits["train"], sorted(line for split in splits.values() for line in split.unreadable)
    notes = list(_pixel_notes(list(splits.values()), pixel_range))
    if len(train) and share:
        whole = source.train
        if has_exact_shares:
            is_test = exact_test_share(whole.labels, whole.owners, share)[train.rows]
        else:
            is_test = held_out(train.groups, train.labels, train.owners, share, TEST_DRAW)
        splits["test"] = train.move(is_test, folder / "test.images")
        account.take("test images", f"a share of {'about ' * (not has_exact_shares)}{share:g} of each class, held out")
    if not len(train):
        example = f" The first is {unreadable[0]}." if unreadable else ""
        raise InputError(f"The data set has no readable training image.{example} Check the path and the files.")
    if "test" in splits and not has_exact_shares:
        _leave_out_what_is_trained_on(source, train, splits["test"])
    for name, split in splits.items():
        (folder / f"{name}.names").write_text(json.dumps([split.source.describe(row) for row in split.rows.tolist()]))
        rows = None if split.source.source_rows is None else split.source.source_rows[split.rows]
        arrays = {"labels": split.labels, "owners": split.owners, "pictures": split.pictures, "rows": rows}
        for kind, values in (arrays | ({} if has_exact_shares else {"groups": split.groups})).items():
            if values is not None:
                values.astype(cache.ARRAY_TYPES[kind]).tofile(folder / f"{name}.{kind}")
    mean, std = _channel_statistics(train.file)
    return cache.EntryFacts(
        classes=list(source.classes),
        owner_names=list(source.owner_names),
        image_size=size,
        mean=mean,
        std=std,
        unreadable=unreadable,
        passed_over=account.passed_over,
        notes=[*account.notes, *_class_notes(source.classes, train, splits.get("test")), *notes],
        pixel_range=pixel_range,
        reading=asdict(
            Reading(account.rows, account.taken, dict(account.reasons + Counter({UNREADABLE: len(unreadable)})))
        ),
    )


def _decoded(source: Source, folder: Path, decoding: Decoding) -> tuple[dict[str, DecodedSplit], str]:
    """The splits by name, and the range by which their deep images were scaled."""

    def decode_all(how: Decoding) -> dict[str, DecodedSplit]:
        given = {"train": source.train} | ({"test": source.test} if source.test else {})
        with quiet_decoders():
            return {name: decode_split(split, folder / f"{name}.images", how) for name, split in given.items()}

    splits, pixel_range = decode_all(decoding), decoding.pixel_range
    if pixel_range == AUTO_RANGE:
        pixel_range = choose_range([extent for split in splits.values() for extent in split.extents])
        if pixel_range not in (AUTO_RANGE, FULL_RANGE, SIXTEEN_BITS):  # which the first pass has used
            splits = decode_all(decoding._replace(pixel_range=pixel_range))
    return splits, pixel_range


def _leave_out_what_is_trained_on(source: Source, train: DecodedSplit, test: DecodedSplit) -> None:
    is_copy = np.isin(test.pictures, train.pictures) | np.isin(test.originals, train.originals)
    is_known = is_copy | np.isin(test.groups, train.groups)
    if len(test) and is_known.all():
        other = "" if is_copy.all() else ", or group-column = none if its groups do not matter"
        raise InputError(
            f"Every test image is {COPY if is_copy.all() else SAME_GROUP}, so none can be scored. "
            f"Set test-split = none to hold out a share of the training images{other}."
        )
    for at in np.flatnonzero(is_known):
        source.account.leave_out(test.source.describe(test.rows[at]), COPY if is_copy[at] else SAME_GROUP)
    if is_known.any():
        test.move(is_known)


def _class_notes(classes: Sequence[str], train: DecodedSplit, test: DecodedSplit | None) -> Iterator[str]:
    if test and (unseen := test.labels[~np.isin(test.labels, train.labels)]).size:
        yield (
            f"No training image has the class {listed(classes[label] for label in np.unique(unseen))}, "
            f"so no model can learn {len(unseen):,} of the {len(test):,} test images."
        )


def _pixel_notes(splits: Sequence[DecodedSplit], pixel_range: str) -> Iterator[str]:
    if deep := sum(len(split.extents) for split in splits):
        plain = sum(map(len, splits)) - deep
        others = f" The other {counted(plain, 'image')}, with 8 bits, keep their values." if plain else ""
        images = counted(deep, "image")
        yield f"The 16-bit or float pixels of {images} are scaled with pixel-range = {pixel_range}.{others}"
    if flattened := sum(split.flattened for split in splits):
        yield f"That leaves {counted(flattened, 'image')} with almost no contrast. Set pixel-range to keep it."


def _channel_statistics(images: Path) -> tuple[list[float], list[float]]:
    """The mean and standard deviation, from whole-number histograms, which have no summation error."""
    histogram = np.zeros((3, 256), dtype=np.int64)
    with images.open("rb") as stream:
        while block := stream.read(3 * _PIXELS_PER_PASS):
            pixels = np.frombuffer(block, dtype=np.uint8)
            histogram += [np.bincount(pixels[channel::3], minlength=256) for channel in range(3)]
    shares, levels = histogram / histogram.sum(axis=1, keepdims=True), np.arange(256) / 255
    mean = (shares * levels).sum(axis=1)
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1))
    return mean.tolist(), np.where(std > 1e-6, std, 1.0).tolist()
