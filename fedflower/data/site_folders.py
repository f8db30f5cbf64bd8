"""Tells SITE/CLASS/IMAGE from class folders that have subfolders."""

import re
from collections import Counter

from fedflower.base.errors import InputError
from fedflower.data import names
from fedflower.data.account import Account
from fedflower.data.files import Listing
from fedflower.data.folders import folder_rows

_COMPANIONS = re.compile(r"masks?|labels?|annotations?|segmentations?|thumbnails?|thumbs?")


def has_site_folders(listing: Listing, missing_labels: str) -> bool:
    """Sites share classes, whereas the subfolders of different classes have names of their own."""
    account = Account()
    try:
        rows = folder_rows(listing, True, account, missing_labels)
    except InputError:
        return False
    if 2 * len(rows.labels) <= account.rows:  # most images lie directly in the first level
        return False
    places = zip(rows.clients or (), rows.labels, rows.splits, strict=True)
    held = {(site, names.fold(label)) for site, label, split in places if split == names.TRAIN}
    sites_of = Counter(label for _, label in held)
    if any(names.is_container(label) or _COMPANIONS.fullmatch(label) for label in sites_of):
        return False
    shared = sorted(label for label, sites in sites_of.items() if sites > 1)
    if len(shared) == 1 < len(sites_of):
        raise InputError(
            f"In {listing.root}, only the folder {shared[0]!r} recurs under several others, so the first level may be "
            "clients or classes. Set partition = natural for clients, or partition = dirichlet for classes."
        )
    return len(shared) > 1
