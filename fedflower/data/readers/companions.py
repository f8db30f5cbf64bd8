"""Masks, thumbnails and other files that go with a picture, and are no samples themselves."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fedflower.base.errors import InputError
from fedflower.config.keys.data import NONE
from fedflower.data import names
from fedflower.data.files import Parts
from fedflower.data.readers.wrappers import subfolder_names

_WORDS = (
    "(?:mask|seg|segmentation|segmap|label|labelmap|annotation|gt|groundtruth|truth|trimap|overlay|contour|outline"
    "|superpixel|depth|thumb|thumbnail|preview)s?"
)
_IN_A_NAME = re.compile(_WORDS)
_OF_A_CLASS = {"no", "non", "not", "with", "without", "wearing"}


def find_companions(root: Path, images: Sequence[Parts], missing_labels: str = "") -> set[Parts]:
    """`mask` can be a class, and a word of a photo's name. So it counts only beside the pictures that it fits."""
    by_folder: dict[Parts, list[str]] = defaultdict(list)
    for parts in images:
        by_folder[parts[:-1]].append(parts[-1])
    found = {(*folder, name) for folder, files in by_folder.items() for name in _beside_their_picture(files)}
    if missing_labels.lower() == NONE:
        return found
    for parent, own in subfolder_names(by_folder).items():
        for name in sorted(filter(_names_companions, own)):
            is_named = names.fold(name) in names.folded_list(missing_labels)
            if is_named or _goes_with_pictures(root, parent, name, own, by_folder):
                inside = _below((*parent, name), by_folder)
                found.update((*folder, file) for folder in inside for file in by_folder[folder])
    return found


def _names_companions(folder: str) -> bool:
    words = [word for word in names.words(folder) if not names.is_container(word)]
    return bool(words and _IN_A_NAME.fullmatch(words[-1])) and _OF_A_CLASS.isdisjoint(words)


def _goes_with_pictures(
    root: Path, parent: Parts, name: str, siblings: set[str], by_folder: Mapping[Parts, list[str]]
) -> bool:
    others = [other for other in siblings if not _names_companions(other)]
    if any(_IN_A_NAME.search(other.lower()) and _OF_A_CLASS & set(names.words(other)) for other in others):
        return False  # as mask beside no_mask
    splits = names.splits_in(name)
    if any(names.holds_pictures(other) or (splits and names.splits_in(other) == splits) for other in others):
        return True

    def pictures(folders: Iterable[Parts]) -> set[Parts]:
        return {_picture_of(file) for folder in folders for file in by_folder.get(folder, ())}

    own = pictures(_below((*parent, name), by_folder))
    if 2 * len(own & pictures([parent])) > len(own):
        return True
    # Files that are numbered alike in every class pair with several others.
    partners = Counter(each for other in others for each in pictures(_below((*parent, other), by_folder)))
    if 2 * sum(partners[each] == 1 for each in own) <= len(own):
        return False
    if len(others) == 1 or len(own) <= partners.total() / 2:
        raise InputError(
            f"The files of {root.joinpath(*parent, name)} are named like the pictures beside it, so it may be a class, "
            f"or hold their masks. Set missing-labels = {name} to leave them out, or none to make it a class."
        )
    return True


def _below(top: Parts, folders: Iterable[Parts]) -> list[Parts]:
    return [folder for folder in folders if folder[: len(top)] == top]


def _beside_their_picture(files: Sequence[str]) -> list[str]:
    """Files such as 1_mask.png and mask_1.png, where the folder has 1.png or image_1.png too."""
    if not _IN_A_NAME.search("/".join(files).lower()):
        return []
    marked = {file for file in files if any(map(_IN_A_NAME.fullmatch, _tokens(file)))}
    pictures = {_picture_of(file) for file in files if file not in marked}
    return [file for file in marked if _picture_of(file) in pictures]


def _tokens(file: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", file.rpartition(".")[0].lower().replace("ground_truth", "gt"))


def _picture_of(file: str) -> Parts:
    """What the names of a picture and of its companions share. A picture's masks may be numbered."""
    tokens = _tokens(file)
    if len(tokens) > 2 and _IN_A_NAME.fullmatch(tokens[-2]) and any(map(str.isdecimal, tokens[:-2])):
        tokens.pop()
    return tuple(token for token in tokens if not (_IN_A_NAME.fullmatch(token) or names.holds_pictures(token)))
