"""Decodes one split into a file of pixels, a few images at a time."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import xxhash

from fedflower.data.decode import Decoded, Decoding, UnreadableImageError, decode
from fedflower.data.pixels import Extent
from fedflower.data.source import NO_GROUP, NO_LABEL, Encoded, EncodedSplit

_SIZE_WORTH_THREADS = 64
_IMAGES_PER_TASK = 32
_MAX_THREADS = 8
_FEW_LEVELS = 3
_BYTES_PER_MOVE = 2**24


@dataclass
class DecodedSplit:
    """The readable `rows` of a source's split, whose pixels lie in `file`."""

    source: EncodedSplit
    file: Path
    rows: np.ndarray
    pictures: np.ndarray
    """A hash of each image's pixels in the file."""
    originals: np.ndarray
    """A hash of each image before it was scaled."""
    unreadable: list[str] = field(default_factory=list)
    extents: list[Extent] = field(default_factory=list)
    flattened: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> np.ndarray:
        return self.source.labels[self.rows]

    @property
    def owners(self) -> np.ndarray | None:
        return None if self.source.owners is None else self.source.owners[self.rows]

    @property
    def groups(self) -> np.ndarray:
        if self.source.groups is None:
            return self.originals
        named = self.source.groups[self.rows]
        return np.where(named == NO_GROUP, self.originals, named)

    def move(self, leaves: np.ndarray, to: Path = Path(os.devnull)) -> Self:
        """Take the images of a mask out of this split, and return them as a split in another file."""
        image_bytes = self.file.stat().st_size // max(1, len(self))
        step = max(1, _BYTES_PER_MOVE // max(1, image_bytes))
        with self.file.open("rb") as old, self.file.open("r+b") as staying, to.open("wb") as leaving:
            for start in range(0, len(self), step):
                mask = leaves[start : start + step]
                images = np.frombuffer(old.read(len(mask) * image_bytes), dtype=np.uint8).reshape(len(mask), -1)
                staying.write(images[~mask].data)
                leaving.write(images[mask].data)
            staying.truncate()
        moved = replace(
            self, file=to, rows=self.rows[leaves], pictures=self.pictures[leaves], originals=self.originals[leaves]
        )
        self.rows, self.pictures, self.originals = self.rows[~leaves], self.pictures[~leaves], self.originals[~leaves]
        return moved


def decode_split(split: EncodedSplit, file: Path, decoding: Decoding) -> DecodedSplit:
    is_written, hashes = np.zeros(len(split.labels), dtype=bool), np.zeros((2, len(split.labels)), dtype=np.uint64)
    unreadable, extents, flattened = [], [], 0
    with file.open("wb") as images:
        for row, (label, decoded) in enumerate(zip(split.labels.tolist(), _in_order(split, decoding), strict=True)):
            if label == NO_LABEL or isinstance(decoded, str):
                unreadable.append(f"{split.describe(row)}: {'no label' if label == NO_LABEL else decoded}")
                continue
            pixels, extent, original = decoded
            images.write(pixels.data)
            is_written[row], hashes[0, row], hashes[1, row] = True, xxhash.xxh3_64_intdigest(pixels.data), original
            if extent:
                extents.append(extent)
                flattened += int(extent.lowest < extent.highest and np.ptp(pixels) < _FEW_LEVELS)
    pictures, originals = hashes[:, is_written]
    return DecodedSplit(split, file, np.flatnonzero(is_written), pictures, originals, unreadable, extents, flattened)


def _in_order(split: EncodedSplit, decoding: Decoding) -> Iterator[Decoded | str]:
    # Pillow releases the interpreter lock while it decodes, which pays only for images that are not tiny.
    threads = min(_MAX_THREADS, os.cpu_count() or 1) if decoding.size >= _SIZE_WORTH_THREADS else 1
    pending: deque[Future[list[Decoded | str]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(split.labels), _IMAGES_PER_TASK):
            images = split.fetch(range(start, min(start + _IMAGES_PER_TASK, len(split.labels))))
            pending.append(pool.submit(_decode_all, images, decoding))
            if len(pending) > threads:
                yield from pending.popleft().result()
        for task in pending:
            yield from task.result()


def _decode_all(images: Sequence[Encoded], decoding: Decoding) -> list[Decoded | str]:
    """Each image, or the reason why it cannot be read."""
    decoded: list[Decoded | str] = []
    for image in images:
        try:
            decoded.append(decode(image, decoding))
        except UnreadableImageError as error:
            decoded.append(str(error))
    return decoded
