"""Patients, lesions and videos: the groups whose images are so alike that they must stay on one side of a split."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash

from fedflower.data import names
from fedflower.data.source import NO_GROUP

# A patient's images span lesions and studies, so the first of these that a row has is its group.
_KINDS = ("patient", "subject", "participant", "person", "case", "study", "exam", "series", "slide", "video", "clip",
          "lesion", "group")  # fmt: skip
_NEED_NO_SUFFIX = ("patient", "subject", "participant", "study", "video", "lesion")
_SHORT = {"pat": "patient", "pt": "patient", "subj": "subject", "sub": "subject", "vid": "video"}
_KIND = "|".join([*_KINDS, *_SHORT])
_SUFFIX = r"(?:instance)?(?:u?u?ids?|identifier|no\.?|nr\.?|num|number|name|code|key|index|idx|#)"
_COLUMN = re.compile(rf"(?:anon|anonymi[sz]ed|source|unique)?(?P<before>id)?(?P<kind>{_KIND})(?P<after>{_SUFFIX})?")
_FOLDER = re.compile(rf"(?!group)({_KIND})(id)?\d\w*")


def group_columns(columns: Iterable[str]) -> list[str]:
    """The columns that are named for a group, the widest kind first."""
    ranked = []
    for name in columns:
        found = _COLUMN.fullmatch(names.column_key(name))
        if found and (found["kind"] in _NEED_NO_SUFFIX or says_id(name)):
            ranked.append((_KINDS.index(_SHORT.get(found["kind"], found["kind"])), not says_id(name), name))
    return [name for *_, name in sorted(ranked)]


def says_id(column: str) -> bool:
    """A plain `lesion` or `subject` may also be the kind of thing that an image shows."""
    return bool((found := _COLUMN.fullmatch(names.column_key(column))) and (found["before"] or found["after"]))


def is_group_folder(name: str) -> bool:
    return bool(_FOLDER.fullmatch(names.column_key(name)))


def group_name(cell: str) -> str:
    """The same however a spreadsheet has written a number. It is empty where the cell names no group."""
    if names.is_placeholder(cell) or cell.startswith("#N/"):
        return ""
    return re.sub(r"^0*(\d+?)([.,]0+)?$", r"\1", names.fold(cell))


def group_hashes(groups: Sequence[str]) -> np.ndarray:
    hashes = {name: xxhash.xxh3_64_intdigest(name.encode()) if name else NO_GROUP for name in set(groups)}
    return np.array([hashes[name] for name in groups], dtype=np.uint64)
