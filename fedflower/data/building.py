"""Decodes a source into the cache's arrays, a few images at a time."""

import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from fedflower.base.errors import InputError
from fedflower.base.seeds import generator
from fedflower.data import cache
from fedflower.data.decode import UnreadableImageError, decode, dimensions, quiet_decoders
from fedflower.data.source import NO_LABEL, Encoded, Part, Source

_LARGEST_KEPT_SIZE = 224
_CHOSEN_SIZES = (32, 64, 128)
_SIZE_SAMPLE = 1000
_IMAGES_PER_TASK = 32
_MAX_THREADS = 8
_PIXELS_PER_PASS = 2**20
_NOTICEABLE_WORK = 100_000  # images times their side: about a second, and more for photos

Decoded = np.ndarray | str
"""The pixels, or the reason why there are none."""


def write_arrays(source: Source, folder: Path, image_size: int, test_share: float) -> cache.EntryFacts:
    train_rows = np.arange(len(source.train.labels))
    plan = {"train": (source.train, train_rows)}
    if source.test is not None:
        plan["test"] = source.test, np.arange(len(source.test.labels))
    elif test_share > 0:
        held_out = hold_out(source.train.labels, source.owners, test_share)
        plan = {"train": (source.train, train_rows[~held_out]), "test": (source.train, train_rows[held_out])}

    unreadable: list[str] = []
    with quiet_decoders():
        size = image_size or _choose_size(source.train)
        count = sum(len(rows) for _, rows in plan.values())
        cache.require_space(folder, count * (3 * size**2 + 16))
        if count * size > _NOTICEABLE_WORK and sys.stderr.isatty():
            print(f"Decoding {count:,} images into {cache.cache_folder()}, once.", file=sys.stderr)
        kept = {name: _write_split(part, rows, size, folder / name, unreadable) for name, (part, rows) in plan.items()}
    if not len(kept["train"]):
        example = f" The first is {unreadable[0]}." if unreadable else ""
        raise InputError(f"The data set has no readable training image.{example} Check the path and the files.")
    if source.owners is not None:
        source.owners[kept["train"]].astype(cache.INDEX_TYPE).tofile(folder / cache.OWNERS)
    mean, std = _channel_statistics(folder / "train.images")
    return cache.EntryFacts(
        list(source.classes), list(source.owner_names), size, mean, std, sorted(unreadable), list(source.passed_over)
    )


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


def _choose_size(part: Part) -> int:
    count = len(part.labels)
    shapes = []
    for row in np.linspace(0, count - 1, min(count, _SIZE_SAMPLE), dtype=int).tolist():
        with suppress(UnreadableImageError):
            shapes.append(dimensions(part.fetch([row])[0]))
    sides = {side for shape in shapes for side in shape}
    if len(sides) == 1 and max(sides) <= _LARGEST_KEPT_SIZE:
        return max(sides)
    typical = np.median([min(shape) for shape in shapes]) if shapes else 0
    return max((size for size in _CHOSEN_SIZES if size <= typical), default=_CHOSEN_SIZES[0])


def _write_split(part: Part, rows: np.ndarray, size: int, stem: Path, unreadable: list[str]) -> np.ndarray:
    """Returns the rows that were written, and adds the others to `unreadable`."""
    written = np.zeros(len(part.labels), dtype=bool)
    with stem.with_suffix(".images").open("wb") as images:
        for row, pixels in zip(rows, _decode_rows(part, rows, size), strict=True):
            if part.labels[row] == NO_LABEL:
                unreadable.append(f"{part.describe(row)}: no label")
            elif isinstance(pixels, str):
                unreadable.append(f"{part.describe(row)}: {pixels}")
            else:
                images.write(pixels.data)
                written[row] = True
    part.labels[written].astype(cache.INDEX_TYPE).tofile(stem.with_suffix(".labels"))
    return np.flatnonzero(written)


def _decode_rows(part: Part, rows: np.ndarray, size: int) -> Iterator[Decoded]:
    # Pillow releases the interpreter lock while it decodes, which pays only for images that are not tiny.
    threads = min(_MAX_THREADS, os.cpu_count() or 1) if size >= _CHOSEN_SIZES[1] else 1
    pending: deque[Future[list[Decoded]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(rows), _IMAGES_PER_TASK):
            pending.append(pool.submit(_decode_all, part.fetch(rows[start : start + _IMAGES_PER_TASK].tolist()), size))
            if len(pending) > threads:
                yield from pending.popleft().result()
        for task in pending:
            yield from task.result()


def _decode_all(images: Sequence[Encoded], size: int) -> list[Decoded]:
    decoded: list[Decoded] = []
    for image in images:
        try:
            decoded.append(decode(image, size))
        except UnreadableImageError as error:
            decoded.append(str(error))
    return decoded


def _channel_statistics(images: Path) -> tuple[list[float], list[float]]:
    """From whole-number histograms, so that the result has no summation error."""
    histogram = np.zeros((3, 256), dtype=np.int64)
    with images.open("rb") as stream:
        while block := stream.read(3 * _PIXELS_PER_PASS):
            pixels = np.frombuffer(block, dtype=np.uint8)
            histogram += [np.bincount(pixels[channel::3], minlength=256) for channel in range(3)]
    shares, levels = histogram / histogram.sum(axis=1, keepdims=True), np.arange(256) / 255
    mean = (shares * levels).sum(axis=1)
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1))
    return mean.tolist(), np.where(std > 1e-6, std, 1.0).tolist()
