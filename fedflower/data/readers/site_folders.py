"""Tells SITE/CLASS/IMAGE from class folders that have subfolders."""

from collections import Counter
from collections.abc import Collection

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import names
from fedflower.data.account import COMPANION, Account
from fedflower.data.class_names import class_key, refuse_near_misses
from fedflower.data.files import Listing, Parts
from fedflower.data.readers.folders import folder_rows, may_be_a_class_folder, training_paths
from fedflower.data.readers.groups import is_group_folder


def has_site_folders(listing: Listing, config: Config) -> bool:
    """Sites share classes, whereas the subfolders of different classes have names of their own."""
    found = _shares_classes(listing, config)
    if not config.keeps_first_rules:
        _refuse_deeper_classes(listing, training_paths(listing, 1 + found, config), int(found))
    return found


def _shares_classes(listing: Listing, config: Config) -> bool:
    account = Account()
    try:
        rows = folder_rows(listing, True, account, config)
    except InputError:
        return False
    if 2 * len(rows.labels) <= account.rows - account.reasons[COMPANION]:  # most images lie directly in the first level
        return False
    meant = {class_key(name): class_key(other) for name, other in config.renamed_classes.items()}
    places = set(zip(rows.clients or (), rows.labels, rows.splits, strict=True))
    held = {(site, label) for site, label, split in places if split == names.TRAIN}
    if not all(may_be_a_class_folder(label) for _, label in held):
        return False
    sites_of = Counter(key for _, key in {(site, meant.get(class_key(name), class_key(name))) for site, name in held})
    shared = sorted(label for label, sites in sites_of.items() if sites > 1)
    if len(shared) < 2 and not config.has_distinct_classes:
        refuse_near_misses((label, site) for site, label in held if class_key(label) not in meant)
    if len(shared) == 1 < len(sites_of):
        raise InputError(
            f"In {listing.root}, only the folder {shared[0]!r} recurs under several others, so the first level may be "
            "clients or classes. Set partition = natural for clients, or partition = dirichlet for classes."
        )
    return len(shared) > 1


def _refuse_deeper_classes(listing: Listing, paths: Collection[Parts], level: int) -> None:
    """Names that recur below several of the supposed classes may be the real ones."""
    below = {
        (path[level], class_key(name))
        for path in paths
        if not any(map(is_group_folder, path[level + 1 :]))
        for name in path[level + 1 :]
        if may_be_a_class_folder(name)
    }
    recurring = sorted(name for name, count in Counter(name for _, name in below).items() if count > 1)
    if len(recurring) > 1 and all(len(path) > level + 1 for path in paths):
        raise InputError(
            f"In {listing.root}, the classes may be folders such as {min(below)[0]!r}, or {recurring[0]!r} and "
            f"{recurring[1]!r}, which recur below those. Set partition = {'natural' if level else 'dirichlet'} for "
            "the former. Otherwise lay the images out as SITE/CLASS/IMAGE, or list them in a CSV."
        )
