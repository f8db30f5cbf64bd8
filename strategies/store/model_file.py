"""Models on disk, as fixed-size rows of raw arrays."""

import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from ..arrays import Layout, Model, raw_bytes
from ..mixing import BlockReader
from .array_file import DamagedStoreError

_ALIGNMENT = 64
LARGE_MODEL_BYTES = 2**21  # from here on, a file of its own costs less than a copy
_MOST_OPEN_FILES = 64


class _Pages(mmap.mmap):
    """Knows where it comes from, and which arrays were made of it."""

    file: "ModelFile"
    arrays: "WeakValueDictionary[str, np.ndarray]"


class ModelFile:
    """Rows of raw arrays. Reading maps the file, so processes share one copy in the page cache."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path = path
        self.layout = layout
        padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in layout.sizes]
        self._offsets = [sum(padded[:index]) for index in range(len(padded))]
        self._row_bytes = max(sum(padded), _ALIGNMENT)

    def write(self, row: int, model: Model) -> None:
        start, model = row * self._row_bytes, self.layout.conform(model)
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            for (name, _, _), offset in zip(self.layout.entries, self._offsets, strict=True):
                file.seek(start + offset)
                file.write(raw_bytes(model[name]).data)
            if file.seek(0, os.SEEK_END) < start + self._row_bytes:
                file.truncate(start + self._row_bytes)

    def read(self, row: int) -> Model:
        """Read-only views; the mapping ends with the last of them."""
        start = row * self._row_bytes
        lead = start % mmap.ALLOCATIONGRANULARITY
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        with open(self.path, "rb") as file:
            pages = _Pages(file.fileno(), lead + self._row_bytes, flags, mmap.PROT_READ, offset=start - lead)
        model: Model = {
            name: np.ndarray(shape, dtype, pages, lead + offset)
            for (name, dtype, shape), offset in zip(self.layout.entries, self._offsets, strict=True)
        }
        pages.file, pages.arrays = self, WeakValueDictionary(model)
        return model

    @contextmanager
    def block_reader(self) -> Iterator[BlockReader]:
        """A reader for one pass over many rows, where mapping their pages can cost three times as much as copying."""
        offsets = {name: offset for (name, _, _), offset in zip(self.layout.entries, self._offsets, strict=True)}

        def read(row: int, name: str, start: int, block: np.ndarray) -> None:
            position = row * self._row_bytes + offsets[name] + start * block.itemsize
            if os.preadv(file.fileno(), [block.data], position) != block.nbytes:
                raise DamagedStoreError(f"{self.path} ends within model {row}")

        with open(self.path, "rb", buffering=0) as file:
            yield read


class _SingleModelFile(ModelFile):
    """Holds one model, and is never written again."""


def has_its_own_file(array: np.ndarray) -> bool:
    """Whether it is mapped from a single model's file."""
    return isinstance(array.base, _Pages) and isinstance(array.base.file, _SingleModelFile)


def _file_that_holds(model: Model, layout: Layout) -> Path | None:
    """There is a file only if `model` is exactly what was read from one. A strategy may have swapped an array."""
    pages = getattr(next(iter(model.values()), None), "base", None)
    if not (isinstance(pages, _Pages) and isinstance(pages.file, _SingleModelFile) and pages.file.layout == layout):
        return None
    is_as_read = all(pages.arrays.get(name) is array for name, array in model.items())
    return pages.file.path if is_as_read and len(model) == len(layout.entries) else None


class LinkedModelFile(ModelFile):
    """Gives each large model a file of its own, so that a reply is stored by a link, and never copied.

    Row 0 is `path`, and row N stands beside it. Small models share `path`, as all did in earlier releases.
    """

    def __init__(self, path: Path, layout: Layout) -> None:
        super().__init__(path, layout)
        self._is_large = self._row_bytes >= LARGE_MODEL_BYTES
        self.own_paths: set[Path] = set()
        """The files of single models that this object has written or read."""

    def write(self, row: int, model: Model) -> None:
        if not self._is_large:
            return super().write(row, model)
        self.own_paths.add(path := self._own_path(row))
        path.unlink(missing_ok=True)  # another name may lead to the same bytes
        if source := _file_that_holds(model, self.layout):
            with suppress(OSError):  # not every file system has links
                return os.link(source, path)
        return ModelFile(path, self.layout).write(0, model)

    def read(self, row: int) -> Model:
        file = self._own_file(row)
        return file.read(0) if file else super().read(row)

    @contextmanager
    def block_reader(self) -> Iterator[BlockReader]:
        with ExitStack() as open_files:
            readers: dict[int, tuple[BlockReader, int]] = {}

            def read(row: int, name: str, start: int, block: np.ndarray) -> None:
                if row in readers:
                    reader, place = readers[row]
                    return reader(place, name, start, block)
                file, place = (own, 0) if (own := self._own_file(row)) else (ModelFile(self.path, self.layout), row)
                if len(readers) < _MOST_OPEN_FILES:
                    readers[row] = open_files.enter_context(file.block_reader()), place
                    return read(row, name, start, block)
                with file.block_reader() as reader:
                    return reader(place, name, start, block)

            yield read if self._is_large else open_files.enter_context(super().block_reader())

    def delete(self) -> None:
        for path in (self.path, *self.own_paths):
            path.unlink(missing_ok=True)

    def _own_path(self, row: int) -> Path:
        return self.path.with_suffix(f".{row}.bin") if row else self.path

    def _own_file(self, row: int) -> ModelFile | None:
        with suppress(FileNotFoundError):
            if self._is_large and (path := self._own_path(row)).stat().st_size == self._row_bytes:
                self.own_paths.add(path)
                return _SingleModelFile(path, self.layout)
        return None
