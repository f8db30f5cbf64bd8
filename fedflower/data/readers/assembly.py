"""Turns the rows of any source into training and test images, and decides which split can be scored."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedflower.base.errors import InputError, did_you_mean
from fedflower.config import Config
from fedflower.config.keys.data import NONE
from fedflower.data import names
from fedflower.data.account import Account
from fedflower.data.class_names import class_key, refuse_near_misses, refuse_several_labels
from fedflower.data.dataset import NO_OWNER
from fedflower.data.names import TEST, TRAIN, VALIDATION, fold, listed
from fedflower.data.readers.groups import group_hashes
from fedflower.data.source import NO_LABEL, Encoded, EncodedSplit, Source

_TOO_UNLIKELY = 0.01


@dataclass(frozen=True)
class Rows:
    """Every row of a source. A label or a client is empty where the row has none."""

    labels: Sequence[str]
    splits: Sequence[str]
    clients: Sequence[str] | None
    """None unless the partition is natural."""
    fetch: Callable[[Sequence[int]], Sequence[Encoded]]
    describe: Callable[[int], str]
    places: Mapping[str, Sequence[str]]
    """Where each split's rows came from, in words."""
    declared_classes: Sequence[str] = ()
    client_folders: Sequence[str] | None = None
    """Given where folders name the classes. It may hold clients that have no image."""
    groups: Sequence[str] | None = None


def assemble(rows: Rows, account: Account, config: Config, is_numbered: bool = False) -> Source:
    """`is_numbered` says that the rows have the order that the user sees, with the training table first."""
    rows, key = _renamed(rows, config.renamed_classes), fold if config.keeps_first_rules else class_key
    by_split: dict[str, list[int]] = defaultdict(list)
    unlabelled = _missing_labels(rows, account, config.missing_labels)
    for row, split in enumerate(rows.splits):
        if rows.labels[row] in unlabelled or names.says_unlabelled(split):
            account.leave_out(rows.describe(row), "marked as unlabelled")
        else:
            by_split[split].append(row)
    trained = _training_split(rows, by_split, account)
    train = by_split.pop(trained)
    account.take("training images", ", ".join(rows.places[trained]))
    labels = rows.labels
    known = Counter[str]()
    for label, count in Counter(labels[row] for row in train if labels[row]).items():
        known[key(label)] += count
    test = _test_rows(rows, by_split, [TEST, VALIDATION] if trained == TRAIN else [], known, key, account, config)
    if not (config.has_distinct_classes or rows.declared_classes):
        _check_names(rows, train, test)

    found = [labels[row] for row in train + test if labels[row]]
    if rows.declared_classes:
        classes = tuple(dict.fromkeys([*rows.declared_classes, *sorted(set(found))]))
        class_index = {name: index for index, name in enumerate(classes)}
    else:
        classes, class_index = names.number_names(found, key)

    def encoded(members: list[int], owners: np.ndarray | None) -> EncodedSplit:
        return EncodedSplit(
            labels=np.array([class_index.get(labels[row], NO_LABEL) for row in members], dtype=np.int64),
            fetch=lambda positions: rows.fetch([members[position] for position in positions]),
            describe=lambda position: rows.describe(members[position]),
            owners=owners,
            groups=group_hashes([rows.groups[row] for row in members]) if rows.groups else None,
            source_rows=np.array(members, dtype=np.int64) if is_numbered else None,
        )

    owner_names, owners, test_owners = _owners(rows, train, test)
    return Source(classes, encoded(train, owners), encoded(test, test_owners) if test else None, owner_names, account)


def _renamed(rows: Rows, meanings: Mapping[str, str]) -> Rows:
    """One config serves all devices, so a name that this data lacks is no error."""
    if not meanings:
        return rows
    by_key = {class_key(name): meant for name, meant in meanings.items()}
    meant = {label: by_key.get(class_key(label), label) for label in {*rows.labels, *rows.declared_classes}}
    labels, declared = ([meant[label] for label in each] for each in (rows.labels, rows.declared_classes))
    return replace(rows, labels=labels, declared_classes=declared)


def _check_names(rows: Rows, train: list[int], test: list[int]) -> None:
    labels, clients = rows.labels, rows.clients
    if rows.client_folders is None:
        first_rows = {labels[row]: row for row in reversed(train + test) if labels[row]}
        refuse_several_labels(first_rows, lambda label: rows.describe(first_rows[label]))
    trained = {(labels[row], clients[row] if clients else TRAIN) for row in train if labels[row]}
    # Test images may mix the spellings of all sites, so they tell only of the names that nobody trains on.
    known = {class_key(label) for label, _ in trained}
    refuse_near_misses(
        trained | {(label, "") for label in {labels[row] for row in test} if class_key(label) not in known}
    )


def _training_split(rows: Rows, by_split: Mapping[str, list[int]], account: Account) -> str:
    if TRAIN in by_split:
        return TRAIN
    for split in (TEST, VALIDATION):
        if not all(map(names.is_placeholder, {rows.labels[row] for row in by_split.get(split, ())})):
            account.notes.append(f"The data has no training split, so its {split} split is taken as the whole set.")
            return split
    raise InputError("The data set has no labelled images. Give each a class, by its folder or in a table.")


def _missing_labels(rows: Rows, account: Account, typed: str) -> set[str]:
    """The labels that stand for no label, in any split."""
    if typed.lower() == NONE:
        return set()
    labels, named = set(rows.labels) - {""}, names.folded_list(typed)
    missing = {label for label in labels if fold(label) in named or names.says_unlabelled(label)}
    trained = {label for label, split in zip(rows.labels, rows.splits, strict=True) if label and split == TRAIN}
    if not typed and trained & missing and len(trained - missing) == 1:
        raise InputError(may_be_a_class(min(trained & missing)))
    if [label for label in trained - missing if label.startswith("-")] == ["-1"]:
        if not typed and trained - missing - {"-1", "0", "1"} and rows.client_folders is None:
            raise InputError(may_be_a_class("-1"))
        if trained != {"-1", "1"}:
            account.notes.append("The label -1 is taken for a class. missing-labels = -1 leaves its images out.")
    return missing


def may_be_a_class(label: str) -> str:
    return (
        f"{label!r} may be a class, or may mark images that have no label. "
        f"Set missing-labels = {label} to leave them out, or missing-labels = none to make it a class."
    )


def _test_rows(
    rows: Rows,
    by_split: Mapping[str, list[int]],
    usual: Sequence[str],
    known: Counter[str],
    key: Callable[[str], str],
    account: Account,
    config: Config,
) -> list[int]:
    """The labelled rows of the chosen split, or of the first `usual` one that has any. Others are left out."""
    labels, chosen = rows.labels, _chosen_split(config.test_split, by_split, account)
    candidates = [chosen] if chosen else usual
    test: list[int] = []
    for split in sorted(by_split, key=lambda split: (split != TEST, split)):
        if test or split not in candidates:
            for row in by_split[split]:
                account.leave_out(rows.describe(row), f"in the unused {split} split")
            continue
        found = Counter(labels[row] for row in by_split[split])
        real = {label: n for label, n in found.items() if key(label) in known or not names.is_placeholder(label)}
        if real and not chosen and not _are_classes(real, known, key, split, rows):
            real = {}
        for row in by_split[split]:
            if labels[row] in real:
                test.append(row)
            else:
                stand_in = f" ({labels[row]!r} is no training class)" if labels[row] else ""
                account.leave_out(rows.describe(row), f"in the {split} split, without a label{stand_in}")
        if test:
            account.take("test images", ", ".join(rows.places[split]))
            if len(real) == 1 < len(known):
                account.notes.append(f"All {len(test):,} test images have the class {listed(real)}.")
        elif chosen:
            raise InputError(f"test-split = {config.test_split} has no labels. Choose another, or none.")
    return test


def _chosen_split(typed: str, by_split: Mapping[str, list[int]], account: Account) -> str:
    chosen = typed if typed in by_split else names.split_meant(typed) or typed
    if not chosen or chosen in by_split:
        return chosen
    if chosen.lower() == NONE:
        return NONE
    if chosen in (TEST, VALIDATION):  # one config serves all devices, and not each has the split
        account.notes.append(f"test-split = {typed} has no effect, since the data has no such split.")
        return ""
    raise InputError(
        f"test-split = {typed!r} is not a split to score on.{did_you_mean(typed, by_split)} "
        f"Choose from {listed([*by_split, NONE])}."
    )


def _are_classes(
    found: Mapping[str, int], known: Counter[str], key: Callable[[str], str], split: str, rows: Rows
) -> bool:
    """Whether a split's labels are real. Unlabelled images often lie in one folder, or all carry one label."""
    folded = set(map(key, found))
    remedy = (
        f"Set test-split = {split} to score on it all the same, or name another split, or none to hold out a share."
    )
    if folded.isdisjoint(known):
        if folded <= set(map(key, rows.client_folders or ())):
            return False
        if len(folded) == 1:
            return len(known) == 1
        raise InputError(
            f"The {split} split has the classes {listed(found)}, and the training images have {listed(known)}. "
            f"With none in common, it is either unlabelled or named in another way. {remedy}"
        )
    if len(folded) == 1 and rows.client_folders is None:
        count = sum(found.values())
        if (known[folded.pop()] / known.total()) ** count < _TOO_UNLIKELY and count > 4:
            raise InputError(
                f"All {count:,} rows of the {split} split have the label {listed(found)}, which is either their class "
                f"or stands in for hidden labels. {remedy}"
            )
    return True


def _owners(
    rows: Rows, train: list[int], test: list[int]
) -> tuple[tuple[str, ...], np.ndarray | None, np.ndarray | None]:
    if (clients := rows.clients) is None:
        return (), None, None
    owner_names, index = names.number_names(rows.client_folders or (clients[row] for row in train if clients[row]))
    if (stray := next((row for row in train if clients[row] not in index), None)) is not None:
        raise InputError(f"{rows.describe(stray)} has no client. Give it one, or choose another partition.")
    by_folded = {fold(name): number for name, number in index.items()}
    return (
        owner_names,
        np.array([index[clients[row]] for row in train], dtype=np.int64),
        np.array([by_folded.get(fold(clients[row]), NO_OWNER) for row in test], dtype=np.int64),
    )
