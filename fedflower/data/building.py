"""Decodes a source into the cache's arrays, a few images at a time."""

import os
import sys
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from fedflower.base.errors import InputError
from fedflower.base.seeds import generator
from fedflower.base.text import counted
from fedflower.config.keys.data import AUTO_RANGE, FULL_RANGE
from fedflower.data import cache
from fedflower.data.account import UNREADABLE
from fedflower.data.dataset import Reading
from fedflower.data.decode import UnreadableImageError, decode_measured, quiet_decoders
from fedflower.data.names import listed
from fedflower.data.pixels import SIXTEEN_BITS, Extent, choose_range
from fedflower.data.source import NO_LABEL, Encoded, EncodedSplit, Source

_SIZE_WORTH_THREADS = 64
_IMAGES_PER_TASK = 32
_FEW_LEVELS = 3
_MAX_THREADS = 8
_PIXELS_PER_PASS = 2**20
_NOTICEABLE_WORK = 100_000  # images times their side: about a second, and more for photos

Decoded = tuple[np.ndarray, Extent | None] | str
"""The pixels and what `decode_measured` says of them, or the reason why there are none."""
Plan = dict[str, tuple[EncodedSplit, np.ndarray]]


@dataclass
class _Pass:
    """What one decoding of all images found."""

    kept: dict[str, np.ndarray] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    extents: list[Extent] = field(default_factory=list)
    flattened: int = 0


def write_arrays(
    source: Source, folder: Path, size: int, test_share: float, pixel_range: str = AUTO_RANGE
) -> cache.EntryFacts:
    account, test_owners = source.account, source.test_owners
    train_rows = np.arange(len(source.train.labels))
    plan: Plan = {"train": (source.train, train_rows)}
    if source.test is not None:
        plan["test"] = source.test, np.arange(len(source.test.labels))
    elif test_share > 0:
        held_out = hold_out(source.train.labels, source.owners, test_share)
        plan = {"train": (source.train, train_rows[~held_out]), "test": (source.train, train_rows[held_out])}
        test_owners = source.owners
        account.take("test images", f"a share of {test_share:g} of each class, held out")

    with quiet_decoders():
        count = sum(len(rows) for _, rows in plan.values())
        cache.require_space(folder, count * (3 * size**2 + 16))
        if count * size > _NOTICEABLE_WORK and sys.stderr.isatty():
            print(f"Decoding {count:,} images into {cache.cache_folder()}, once.", file=sys.stderr)
        done = _write_splits(plan, size, folder, pixel_range)
        if pixel_range == AUTO_RANGE:
            pixel_range = choose_range(done.extents)
            if pixel_range not in (AUTO_RANGE, FULL_RANGE, SIXTEEN_BITS):  # which the first pass has used
                done = _write_splits(plan, size, folder, pixel_range)
    if not len(done.kept["train"]):
        example = f" The first is {done.unreadable[0]}." if done.unreadable else ""
        raise InputError(f"The data set has no readable training image.{example} Check the path and the files.")
    for name, owners in (("train", source.owners), ("test", test_owners)):
        if owners is not None and name in done.kept:
            owners[done.kept[name]].astype(cache.INDEX_TYPE).tofile(folder / f"{name}.owners")
    mean, std = _channel_statistics(folder / "train.images")
    left_out = account.reasons + Counter({UNREADABLE: len(done.unreadable)})
    return cache.EntryFacts(
        classes=list(source.classes),
        owner_names=list(source.owner_names),
        image_size=size,
        mean=mean,
        std=std,
        unreadable=sorted(done.unreadable),
        passed_over=list(source.passed_over),
        notes=[*account.notes, *_class_notes(source.classes, plan, done), *_pixel_notes(done, pixel_range)],
        pixel_range=pixel_range,
        reading=asdict(Reading(account.rows, account.taken, dict(left_out))),
    )


def _class_notes(classes: Sequence[str], plan: Plan, done: _Pass) -> Iterator[str]:
    labels = {name: part.labels[done.kept[name]] for name, (part, _) in plan.items()}
    if "test" in labels and (unseen := labels["test"][~np.isin(labels["test"], labels["train"])]).size:
        yield (
            f"No training image has the class {listed(classes[label] for label in np.unique(unseen))}, "
            f"so no model can learn {len(unseen):,} of the {len(labels['test']):,} test images."
        )


def _pixel_notes(done: _Pass, pixel_range: str) -> Iterator[str]:
    if done.extents:
        plain = sum(map(len, done.kept.values())) - len(done.extents)
        others = f" The other {counted(plain, 'image')}, with 8 bits, keep their values." if plain else ""
        deep = counted(len(done.extents), "image")
        yield f"The 16-bit or float pixels of {deep} are scaled with pixel-range = {pixel_range}.{others}"
    if done.flattened:
        yield f"That leaves {counted(done.flattened, 'image')} with almost no contrast. Set pixel-range to keep it."


def hold_out(labels: np.ndarray, owners: np.ndarray | None, share: float) -> np.ndarray:
    """A mask of about `share` of each class, which leaves every class and every client a training image.

    The seed is fixed, so that the runs of a study share one test set and one cache entry.
    """
    order = generator(0, "hold-out").permutation(len(labels))
    spare = np.ones(len(labels), dtype=bool)
    for groups in (labels,) if owners is None else (labels, owners):
        spare[np.unique(groups[order], return_index=True)[1]] = False
    candidates = order[spare]
    by_class = candidates[np.argsort(labels[candidates], kind="stable")]
    values, counts = np.unique(labels, return_counts=True)
    quota = np.rint(share * counts)[np.searchsorted(values, labels[by_class])]
    rank = np.arange(len(by_class)) - np.searchsorted(labels[by_class], labels[by_class])
    mask = np.zeros(len(labels), dtype=bool)
    mask[by_class[rank < quota]] = True
    if not mask.any():
        mask[candidates[:1]] = True
    return mask


def _write_splits(plan: Plan, size: int, folder: Path, pixel_range: str) -> _Pass:
    done = _Pass()
    for name, (part, rows) in plan.items():
        written = np.zeros(len(part.labels), dtype=bool)
        with (folder / f"{name}.images").open("wb") as images:
            for row, decoded in zip(rows, _decode_rows(part, rows, size, pixel_range), strict=True):
                if part.labels[row] == NO_LABEL:
                    done.unreadable.append(f"{part.describe(row)}: no label")
                elif isinstance(decoded, str):
                    done.unreadable.append(f"{part.describe(row)}: {decoded}")
                else:
                    pixels, extent = decoded
                    images.write(pixels.data)
                    written[row] = True
                    if extent:
                        done.extents.append(extent)
                        done.flattened += int(extent.lowest < extent.highest and np.ptp(pixels) < _FEW_LEVELS)
        part.labels[written].astype(cache.INDEX_TYPE).tofile(folder / f"{name}.labels")
        done.kept[name] = np.flatnonzero(written)
    return done


def _decode_rows(part: EncodedSplit, rows: np.ndarray, size: int, pixel_range: str) -> Iterator[Decoded]:
    # Pillow releases the interpreter lock while it decodes, which pays only for images that are not tiny.
    threads = min(_MAX_THREADS, os.cpu_count() or 1) if size >= _SIZE_WORTH_THREADS else 1
    pending: deque[Future[list[Decoded]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(rows), _IMAGES_PER_TASK):
            images = part.fetch(rows[start : start + _IMAGES_PER_TASK].tolist())
            pending.append(pool.submit(_decode_all, images, size, pixel_range))
            if len(pending) > threads:
                yield from pending.popleft().result()
        for task in pending:
            yield from task.result()


def _decode_all(images: Sequence[Encoded], size: int, pixel_range: str) -> list[Decoded]:
    decoded: list[Decoded] = []
    for image in images:
        try:
            decoded.append(decode_measured(image, size, pixel_range))
        except UnreadableImageError as error:
            decoded.append(str(error))
    return decoded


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
