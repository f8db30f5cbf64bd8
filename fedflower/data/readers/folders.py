"""Reads classes, splits and clients from the folders that images lie in."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.config.keys.data import NONE
from fedflower.data import names
from fedflower.data.account import COMPANION, Account
from fedflower.data.class_names import class_key
from fedflower.data.files import IMAGE_SUFFIXES, Listing, Parts
from fedflower.data.names import TRAIN, VALIDATION, split_named
from fedflower.data.readers.assembly import Rows, may_be_a_class
from fedflower.data.readers.companions import find_companions
from fedflower.data.readers.groups import is_group_folder
from fedflower.data.readers.wrappers import without, wrapping_folders

_SPLIT_AMONG_CLASSES = "in a folder that is named for a split, with no class"


class _Place(NamedTuple):
    """What the images of one folder are; or, with a `reason`, why they are left out."""

    split: str = TRAIN
    label: str = ""
    client: str = ""
    reason: str = ""


def folder_rows(listing: Listing, natural: bool, account: Account, config: Config) -> Rows:
    depth, missing_labels = 2 if natural else 1, config.missing_labels
    images, companions, wrappers = _samples(listing, config)
    inner = {folder: without(wrappers, folder) for folder in dict.fromkeys(parts[:-1] for parts in images)}
    top, plain, paths = _plain_paths(listing, inner, depth)
    places = _places(listing, paths, depth, all_are_classes=missing_labels.lower() == NONE)

    labels = {place.label for place in places.values() if not place.reason}
    splits = {place.split for place in places.values() if not place.reason}
    some_left_out = any(place.reason for place in places.values())
    only_split_names = all(map(names.is_container, labels)) and any(map(names.splits_in, labels))
    if (
        not labels
        or (only_split_names and (len(labels) > 1 or some_left_out))
        or (some_left_out and TRAIN not in splits)
        or (natural and not config.keeps_first_rules and any(map(_only_wraps, places.items())))
        or any(split_named(place.client) == TRAIN for place in places.values())
    ):
        raise InputError(
            f"{listing.root} has no images laid out as {'CLIENT/' if natural else ''}CLASS/IMAGE"
            f"{', which partition = natural needs' if natural else ''}. "
            "Sort them into such folders, or set dataset to a CSV of file and label."
        )
    doubted = [place.label for place in places.values() if place.reason == _SPLIT_AMONG_CLASSES]
    if doubted and len(labels) == 1 and not missing_labels:
        raise InputError(f"In {listing.root}, the folder {may_be_a_class(doubted[0])}")
    if not natural:
        _refuse_client_folders(listing, {_take_split(path, depth)[1] for path in paths.values()}, config)

    account.rows += len(images) + len(companions)
    for parts in sorted(companions):
        account.leave_out(str(listing.root.joinpath(*parts)), COMPANION)
    used = []
    for parts in images:
        if reason := places[parts[:-1]].reason:
            account.leave_out(str(listing.root.joinpath(*parts)), reason)
        else:
            used.append(parts)
    own = [places[parts[:-1]] for parts in used]
    groups = {} if config.keeps_first_rules else {folder: _group_of(paths[folder], places[folder]) for folder in paths}
    if any(groups.values()):
        account.take("groups", f"folders such as {min(filter(None, groups.values()))!r}")
    unseen = wrappers | (_ancestors(parts[:-1] for parts in companions) - _ancestors(inner))
    folders = [without(wrappers, folder) for folder in listing.folders if folder not in unseen]
    return Rows(
        labels=[place.label for place in own],
        splits=[place.split for place in own],
        clients=[place.client for place in own] if natural else None,
        fetch=lambda rows: [listing.root.joinpath(*used[row]) for row in rows],
        describe=lambda row: str(listing.root.joinpath(*used[row])),
        places=_layouts(places),
        client_folders=_clients(folders, top, plain, places.values()) if natural else (),
        groups=[groups[parts[:-1]] for parts in used] if any(groups.values()) else None,
    )


def training_paths(listing: Listing, depth: int, config: Config) -> set[Parts]:
    """The folders of the training images, without wrappers and the split."""
    images, _, wrappers = _samples(listing, config)
    inner = {folder: without(wrappers, folder) for folder in {parts[:-1] for parts in images}}
    taken = (_take_split(path, depth) for path in _plain_paths(listing, inner, depth)[2].values())
    return {path for split, path in taken if split in (TRAIN, None) and len(path) >= depth}


def may_be_a_class_folder(name: str) -> bool:
    return not (names.is_container(name) or is_group_folder(name))


def names_classes(folders: Collection[Parts]) -> bool:
    """Whether the folders that hold images differ in more than a split or a number, as `train` and `test_2` do not."""

    def essence(name: str) -> str:
        own = [word for word in names.words(name) if not names.is_container(word)]
        return name if own == names.words(name) else " ".join(own)

    return len({tuple(filter(None, map(essence, parts))) for parts in folders}) > 1


def _samples(listing: Listing, config: Config) -> tuple[list[Parts], set[Parts], set[Parts]]:
    """The images that are samples, those that only go with one, and the folders that only wrap others."""
    images = listing.ending_in(IMAGE_SUFFIXES)
    if config.keeps_first_rules:
        return images, set(), set()
    if companions := find_companions(listing.root, images, config.missing_labels):
        images = [parts for parts in images if parts not in companions]
    return images, companions, wrapping_folders({parts[:-1] for parts in images})


def _plain_paths(
    listing: Listing, inner: dict[Parts, Parts], depth: int
) -> tuple[Parts, dict[Parts, Parts], dict[Parts, Parts]]:
    """The folder around the whole set, the plain form of each path below it, and that form for each real folder."""
    top = _unwrap(set(filter(None, inner.values())), depth)
    plain = _plain_splits(listing, {path[len(top) :] for path in inner.values()}, depth)
    return top, plain, {folder: plain[path[len(top) :]] for folder, path in inner.items()}


def _ancestors(folders: Iterable[Parts]) -> set[Parts]:
    return {folder[: level + 1] for folder in set(folders) for level in range(len(folder))}


def _only_wraps(item: tuple[Parts, _Place]) -> bool:
    folder, place = item
    return place.split == TRAIN and place.label.lower() == "images" and folder[-1] != place.label


def _group_of(path: Parts, place: _Place) -> str:
    return next(
        (names.column_key(name) for name in path if name not in (place.label, place.client) and is_group_folder(name)),
        "",
    )


def _places(listing: Listing, paths: dict[Parts, Parts], depth: int, all_are_classes: bool) -> dict[Parts, _Place]:
    taken = {folder: _take_split(path, depth) for folder, path in paths.items()}
    if depth == 1 and any(
        split == TRAIN == split_named(paths[folder][0]) for folder, (split, _) in taken.items() if split
    ):
        # Beside train/CLASS, OTHER/train/CLASS is a second copy of the set and no class.
        taken |= {folder: (None, path) for folder, path in paths.items() if path and not split_named(path[0])}
    splits = {split for split, _ in taken.values() if split}
    classes = {
        names.fold(rest[depth - 1]) for split, rest in taken.values() if len(rest) >= depth and split in (TRAIN, None)
    }

    def place(folder: Parts, split: str | None, rest: Parts) -> _Place:
        if split and split != TRAIN:  # test images need no client
            has_client = len(rest) >= depth == 2 and (
                names.fold(rest[1]) in classes or names.fold(rest[0]) not in classes
            )
            return _Place(split, rest[1], rest[0]) if has_client else _Place(split, rest[0])
        if len(rest) < depth or (not split and TRAIN in splits and _is_split_folder(rest[depth - 1], True)):
            return _Place(reason="in no class folder")
        if not split and not all_are_classes and _is_split_folder(rest[depth - 1], False):
            return _Place(label=rest[depth - 1], reason=_SPLIT_AMONG_CLASSES)
        if TRAIN in splits and not split and depth == 1:
            if splits == {TRAIN} and not names.says_unlabelled(rest[0]):
                raise InputError(
                    f"{listing.root.joinpath(*folder)} lies beside a train folder that has subfolders, so `train` may "
                    "be a split or a class. Set dataset to the train folder itself, or to a CSV of file and label."
                )
            return _Place(reason="outside the train and test folders")
        return _Place(TRAIN, rest[depth - 1], rest[0] if depth == 2 else "")

    return {folder: place(folder, *split_and_rest) for folder, split_and_rest in taken.items()}


def _is_split_folder(name: str, has_train_folder: bool) -> bool:
    """Among class folders, `train` and `valid` may well be classes, while `test` and `val` hold unlabelled images."""
    splits = [word for word in names.words(name) if split_named(word)] if names.is_container(name) else []
    return any(has_train_folder or word not in ("train", "training", "valid") for word in splits)


def _plain_splits(listing: Listing, folders: set[Parts], depth: int) -> dict[Parts, Parts]:
    """Each folder's path as if the splits had their plain names: seg_train/seg_train/cat becomes train/cat."""
    renamed = _paired_names(listing, folders) or _other_validation_name(folders, depth)
    below: dict[str, list[Parts]] = defaultdict(list)
    for parts in filter(None, folders):
        below[parts[0]].append(parts[1:])
    plain: dict[Parts, Parts] = {(): ()}
    for name, inner in below.items():
        skipped, split = 0, split_named(renamed.get(name, name))
        while split and all(len(parts) > skipped + (depth if split == TRAIN else 1) for parts in inner):
            wrapper, *others = {parts[skipped] for parts in inner}
            if others or not (wrapper == name or (names.is_container(wrapper) and names.splits_in(wrapper) <= {split})):
                break
            skipped += 1
        plain |= {(name, *parts): (renamed.get(name, name), *parts[skipped:]) for parts in inner}
    return plain


def _paired_names(listing: Listing, folders: set[Parts]) -> dict[str, str]:
    """The split of each folder whose name differs from another in only that word, as seg_train and seg_test do."""
    tops = sorted({parts[0] for parts in folders if parts})
    exact = set(filter(None, map(split_named, tops)))
    if TRAIN in exact and len(exact) > 1:
        return {}
    by_stem: dict[Parts, dict[str, str]] = defaultdict(dict)
    for name in tops:
        found = [split for word in names.words(name) if (split := split_named(word))]
        if len(found) == 1:
            by_stem[tuple(word for word in names.words(name) if not names.is_container(word))][name] = found[0]
    nested = {parts[0] for parts in folders if len(parts) > 1}
    pairs = [
        group
        for group in by_stem.values()
        if len(set(group.values())) > 1
        and any(split == TRAIN and (name in nested or len(group) == len(tops)) for name, split in group.items())
    ]
    trains = [name for group in pairs for name, split in group.items() if split == TRAIN]
    if len(trains) > 1:
        raise InputError(
            f"In {listing.root}, {trains[0]!r} and {trains[1]!r} have test folders beside them, so they may be splits, "
            "or clients or classes. Sort the images as NAME/train and NAME/test, or list them in a CSV."
        )
    return pairs[0] if pairs else {}


def _other_validation_name(folders: set[Parts], depth: int) -> dict[str, str]:
    """dev/CLASS or eval/CLASS, where train/CLASS lies beside it and val does not."""
    tops = {parts[0] for parts in folders if len(parts) > depth}
    found = [name for name in tops if names.split_meant(name) == VALIDATION]
    return {found[0]: VALIDATION} if len(found) == 1 and TRAIN in map(split_named, tops) else {}


def _layouts(places: dict[Parts, _Place]) -> dict[str, list[str]]:
    """Each split's layouts, such as train/CLASS/IMAGE."""
    layouts: dict[str, set[str]] = defaultdict(set)
    for folder, place in places.items():
        if not place.reason:
            parts = list(folder[: len(folder) - folder[::-1].index(place.label)])
            parts[-1] = "CLASS"
            if place.client in parts:
                parts[parts.index(place.client)] = "CLIENT"
            own_split = [name for name in folder[len(parts) :][:1] if split_named(name) == place.split]
            layouts[place.split].add("/".join([*parts, *own_split, "IMAGE"]))
    return {split: sorted(found) for split, found in layouts.items()}


def _unwrap(folders: set[Parts], depth: int) -> Parts:
    """The folder that really holds the set: an unpacked archive often adds one or two above it."""
    level = 0
    while len({parts[: level + 1] for parts in folders}) == 1 and len(folders) > 1:
        if any(len(parts) <= level + depth for parts in folders) or split_named(next(iter(folders))[level]):
            break
        below = {parts[level + 1] for parts in folders}
        if depth > 1 and all(map(split_named, below)) and any(len(parts) <= level + 3 for parts in folders):
            break  # the only client, with its own train and test folders
        level += 1
    return next(iter(folders), ())[:level]


def _take_split(folders: Parts, depth: int) -> tuple[str | None, Parts]:
    """A folder names a split only if enough folders remain without it, so `train` can also be a class."""
    for level, name in enumerate(folders[:2]):
        split = split_named(name)
        needed = 1 if level == 0 and split != TRAIN else depth
        if split and len(folders) > needed:
            return split, folders[:level] + folders[level + 1 :]
    return None, folders


def _clients(folders: list[Parts], top: Parts, plain: dict[Parts, Parts], places: Collection[_Place]) -> list[str]:
    """The clients come from the folders, not the images, so that one with no image still counts."""
    if any(real != path for real, path in plain.items()):
        return sorted({place.client for place in places if place.client and place.split == TRAIN})
    below = [parts[len(top) :] for parts in folders if parts[: len(top)] == top and len(parts) > len(top)]
    in_train = [parts[1] for parts in below if len(parts) == 2 and split_named(parts[0]) == TRAIN]
    on_top = [parts[0] for parts in below if len(parts) == 1 and not split_named(parts[0])]
    owning = {place.client for place in places}
    return in_train + [name for name in on_top if name in owning or not _is_no_client(name)]


def _is_no_client(name: str) -> bool:
    return names.says_unlabelled(name) or _is_split_folder(name, has_train_folder=False)


def _refuse_client_folders(listing: Listing, places: set[Parts], config: Config) -> None:
    """Taking clients for classes would train without complaint, and learn nonsense."""
    if any(len(folders) == 1 for folders in places):
        return
    key = str if config.keeps_first_rules else class_key
    pairs = {(folders[0], key(folders[1])) for folders in places if folders and may_be_a_class_folder(folders[1])}
    repeated = sorted(name for name, count in Counter(inner for _, inner in pairs).items() if count > 1)
    if len(repeated) > 1:
        raise InputError(
            f"In {listing.root}, the folders {repeated[0]!r} and {repeated[1]!r} recur under several others, so the "
            "first level may be clients or classes. For clients, set partition = natural. "
            "Otherwise set dataset to a CSV of file and label."
        )
