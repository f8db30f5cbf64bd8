"""Finds the files that a label table names, by their path, their name alone, or their name without its suffix."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product, takewhile
from pathlib import Path
from urllib.parse import unquote

from fedflower.base.errors import InputError
from fedflower.data import names
from fedflower.data.files import IMAGE_SUFFIXES, Parts, list_folder
from fedflower.data.readers.companions import find_companions

_IMAGE_ENDINGS = tuple(IMAGE_SUFFIXES)


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_IMAGE_ENDINGS)


class ImageFinder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stems: dict[Path, dict[str, list[Path]]] = {}

    def knows(self, written: str, search: bool = True) -> bool:
        return bool(written and (self._at(written) or (search and (self._below(written) or self._moved(written, 1)))))

    def locate(self, written: Sequence[str], splits: Sequence[str | None]) -> list[Path]:
        """A path for each name, which does not exist where no file fits. `splits` tells equal names apart."""
        found = [self._at(name) for name in written]
        # Only if no name fits as it is written, so that a missing file is never replaced by its namesake.
        if not any(found):
            below = [self._below(name) for name in written]
            if not any(below):
                levels = zip(*{tuple(_pieces(name)[:-1]) for name in written}, strict=False)
                shared = sum(1 for _ in takewhile(lambda level: len(set(level)) == 1, levels))
                below = [self._moved(name, len(_pieces(name)) - shared) for name in written]
            found = [[self.folder.joinpath(*parts) for parts in self._samples(each)] for each in below]
            if any(len(paths) > 1 for paths in found):
                found = [self._in_split(paths, split) for paths, split in zip(found, splits, strict=True)]
        for name, paths in zip(written, found, strict=True):
            if len(paths) > 1:
                raise InputError(
                    f"The image {name!r} may be {paths[0]} or {paths[1]}. "
                    "Set image-folder to the folder that is meant, or write whole paths in the table."
                )
        return [paths[0] if paths else self.folder / _forward(name) for name, paths in zip(written, found, strict=True)]

    def _at(self, written: str) -> list[Path]:
        """The file, even if it was written with Windows' separators or another system's form of accents."""
        forward = _forward(written)
        spellings = (written, forward, unicodedata.normalize("NFC", forward), unicodedata.normalize("NFD", forward))
        paths = [self.folder / os.fsdecode(name.encode()) for name in dict.fromkeys(spellings)]  # whatever the locale
        if path := next(filter(os.path.isfile, paths), None):
            return [path]
        return next(filter(None, (self._by_stem(path.parent).get(path.name) for path in paths)), [])

    def _by_stem(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._stems:
            self._stems[folder] = defaultdict(list)
            is_readable = os.path.isdir(folder) and os.access(folder, os.R_OK)
            for name in sorted(filter(has_image_suffix, os.listdir(folder))) if is_readable else ():
                self._stems[folder][name.rpartition(".")[0]].append(folder / name)
        return self._stems[folder]

    def _below(self, written: str) -> list[Parts]:
        *folders, name = names.tidy(_forward(written)).removeprefix("./").split("/")
        # pandas writes the id 7 as 7.0 once its column has had a gap.
        namesakes = self._by_name.get(name) or self._by_name.get(re.sub(r"^(\d+)[.,]0$", r"\1", name), [])
        return [parts for parts in namesakes if list(map(names.tidy, parts[-1 - len(folders) : -1])) == folders]

    def _moved(self, written: str, telling: int) -> list[Parts]:
        """The files whose paths end most like one from another machine, in any letter case.

        The end must be the file's whole path here, or the `telling` last pieces, in which the table's paths differ.
        """
        pieces = _pieces(written)
        for count in range(len(pieces), 0, -1):
            fitting = self._by_ending.get(tuple(pieces[-count:]), [])
            if fitting := [parts for parts in fitting if count >= min(telling, len(parts))]:
                return fitting
        return []

    def _samples(self, namesakes: list[Parts]) -> list[Parts]:
        """A picture and its mask often have one name."""
        return [parts for parts in namesakes if len(namesakes) == 1 or parts not in self._companions] or namesakes

    @cached_property
    def _images(self) -> list[Parts]:
        return list_folder(self.folder).ending_in(IMAGE_SUFFIXES)

    @cached_property
    def _companions(self) -> set[Parts]:
        with suppress(InputError):
            return find_companions(self.folder, self._images)
        return set()

    @cached_property
    def _by_ending(self) -> dict[Parts, list[Parts]]:
        index = defaultdict(list)
        for parts in self._images:
            *folders, name = _pieces("/".join(parts))
            for start, last in product(range(len(parts)), (name, name.rpartition(".")[0])):
                index[(*folders[start:], last)].append(parts)
        return index

    @cached_property
    def _by_name(self) -> dict[str, list[Parts]]:
        index = defaultdict(list)
        for parts in self._images:
            name = names.tidy(parts[-1])
            index[name].append(parts)
            index[name.rpartition(".")[0]].append(parts)
        return index

    def _in_split(self, paths: list[Path], split: str | None) -> list[Path]:
        """Those in the split's own folder. Validation images often lie among the training images."""
        if split is None:
            return paths
        named = {path: names.splits_in(str(path.parent.relative_to(self.folder))) for path in paths}
        for wanted in (split, names.TRAIN) if split == names.VALIDATION else (split,):
            if own := [path for path in paths if wanted in named[path]]:
                return own
        return paths if len(paths) > 1 else [path for path in paths if not named[path]]


def _forward(written: str) -> str:
    return os.path.expanduser(written.replace("\\", "/"))


def _pieces(written: str) -> list[str]:
    path = unquote(written) if written.startswith("file:") else written
    return names.tidy(path.replace("\\", "/")).casefold().split("/")
