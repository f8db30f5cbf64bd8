"""Folders that only wrap others, as `images` does in SITE/images/CLASS."""

from collections import defaultdict
from collections.abc import Collection

from fedflower.data import names
from fedflower.data.files import Parts


def subfolder_names(image_folders: Collection[Parts]) -> dict[Parts, set[str]]:
    """For each folder above these, the subfolders that lead to them."""
    children: dict[Parts, set[str]] = defaultdict(set)
    for folder in image_folders:
        for level, name in enumerate(folder):
            children[folder[:level]].add(name)
    return children


def wrapping_folders(image_folders: Collection[Parts]) -> set[Parts]:
    children, found = subfolder_names(image_folders), set()
    for parent, own in children.items():
        # Beside `sketches`, `photos` is a site or a class.
        are_plain = all(names.holds_pictures(name) or names.is_container(name) for name in own)
        for name in own:
            is_plain = are_plain and names.holds_pictures(name)
            if (*parent, name) not in image_folders and (
                is_plain or (len(own) == 1 and _tells_nothing(name, parent, children))
            ):
                found.add((*parent, name))
    return found


def without(wrappers: Collection[Parts], folder: Parts) -> Parts:
    return tuple(name for level, name in enumerate(folder, start=1) if folder[:level] not in wrappers)


def _tells_nothing(only_child: str, parent: Parts, children: dict[Parts, set[str]]) -> bool:
    """It repeats its parent's name, as an unpacked archive does, or each of its parent's siblings has just the same."""
    if not parent or names.splits_in(only_child):
        return False
    siblings = [name for name in children[parent[:-1]] if not names.splits_in(name)]
    is_everywhere = len(siblings) > 1 and all(children.get((*parent[:-1], name)) == {only_child} for name in siblings)
    return only_child == parent[-1] or is_everywhere
