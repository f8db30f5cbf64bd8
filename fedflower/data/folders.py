"""Reads classes, splits and clients from the folders that images lie in."""

from collections import Counter

from fedflower.base.errors import InputError
from fedflower.data.files import IMAGE_SUFFIXES, Listing, Parts
from fedflower.data.names import TRAIN, split_named
from fedflower.data.source import ImageFile, Source, source_of_files


def read_folders(listing: Listing, natural: bool) -> Source:
    layout = "CLIENT/CLASS/IMAGE" if natural else "CLASS/IMAGE"
    depth = 2 if natural else 1
    images = listing.ending_in(IMAGE_SUFFIXES)
    top = _unwrap({parts[:-1] for parts in images if len(parts) > 1}, depth)
    places = {parts[:-1]: _take_split(parts[len(top) : -1], depth) for parts in images}
    splits = {split for split, _ in places.values() if split}
    has_train_folder = TRAIN in splits

    files, passed_over = [], []
    for parts in images:
        path = listing.root.joinpath(*parts)
        split, folders = places[parts[:-1]]
        if split not in (None, TRAIN):  # test images need no client
            files.append(ImageFile(path, folders[min(depth, len(folders)) - 1], split))
        elif len(folders) < depth or (has_train_folder and not split and split_named(folders[depth - 1])):
            passed_over.append(f"{path}: in no class folder")
        elif has_train_folder and not split and not natural:
            if splits == {TRAIN}:
                raise InputError(
                    f"{path} lies beside a train folder that has subfolders, so `train` may be a split or a class. "
                    "Set dataset to the train folder itself, or to a CSV of file and label."
                )
            passed_over.append(f"{path}: outside the train and test folders")
        else:
            files.append(ImageFile(path, folders[depth - 1], TRAIN, folders[0] if natural else ""))

    labels = {file.label for file in files}
    only_split_names = len(labels) > 1 and all(map(split_named, labels))
    if not files or only_split_names or (passed_over and all(file.split != TRAIN for file in files)):
        raise InputError(
            f"{listing.root} has no images laid out as {layout}"
            f"{', which partition = natural needs' if natural else ''}. "
            "Sort them into such folders, or set dataset to a CSV of file and label."
        )
    if not natural:
        _refuse_client_folders(listing, {folders for _, folders in places.values()})
    return source_of_files(files, _clients(listing, top) if natural else None, passed_over)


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


def _clients(listing: Listing, top: Parts) -> list[str]:
    """From the folders, not the images, so that a client with none still counts."""
    below = [parts[len(top) :] for parts in listing.folders if parts[: len(top)] == top and len(parts) > len(top)]
    in_train = [parts[1] for parts in below if len(parts) == 2 and split_named(parts[0]) == TRAIN]
    return in_train + [parts[0] for parts in below if len(parts) == 1 and not split_named(parts[0])]


def _refuse_client_folders(listing: Listing, places: set[Parts]) -> None:
    """Taking clients for classes would train without complaint, and learn nonsense."""
    if any(len(folders) == 1 for folders in places):
        return
    parents = Counter(inner for _, inner in {folders[:2] for folders in places if folders})
    repeated = sorted(name for name, count in parents.items() if count > 1)
    if len(repeated) > 1:
        raise InputError(
            f"In {listing.root}, the folders {repeated[0]!r} and {repeated[1]!r} recur under several others, so the "
            "first level may be clients or classes. For clients, set partition = natural. "
            "Otherwise set dataset to a CSV of file and label."
        )
