"""Names as people write them: of classes, clients, splits and columns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from fedflower.base.errors import InputError, did_you_mean
from fedflower.base.text import first_few

TRAIN, TEST, VALIDATION = "train", "test", "validation"
UNLABELLED = "unlabelled"
_SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
}
# These also name folders of other things, so they count only in a split column or a table's name.
_OTHER_SPLITS = dict.fromkeys(("dev", "eval", "evaluation", "holdout", "heldout"), VALIDATION)
_FILLER = "sets?|data|dataset|images?|imgs?|pics?|pictures|photos|files|jpe?gs?|pngs?|split|parts?|batch|shard|chunk"
_PICTURES = re.compile("images?|imgs?|pics?|pictures|photos|scans|originals?|raw|rgb|frames|inputs?|slices")
_RUN_TOGETHER = re.compile(rf"({'|'.join(_SPLITS)})({_FILLER}|labels?)")
_UNLABELLED = re.compile(r"unlabell?ed|nolabels?|unsup(ervised)?")
_PLACEHOLDER = re.compile(r"|-\d+|[-?.]+|unknown|unk|none|null|nan|n/?a|<na>|tbd|todo|hidden|dummy|all|unsorted")

# Each in order of preference.
IMAGE_COLUMNS = ("file", "filename", "filepath", "path", "image", "img", "imagepath", "imagefile", "imagename", "photo")
ID_COLUMNS = ("imageid", "imgid", "fileid", "idcode", "id", "name")
LABEL_COLUMNS = ("label", "labels", "class", "classname", "labelname", "finelabel", "category", "target")
CLIENT_COLUMNS = ("client", "clientid", "owner", "user", "userid", "writerid", "site", "device", "partitionid")
SPLIT_COLUMNS = ("split", "subset", "set")


def split_named(name: str) -> str | None:
    return _SPLITS.get(name.strip().lower())


def split_meant(name: str) -> str | None:
    """The split that a name stands for, where it is known to be a split's. `dev` and `test_set` count too."""
    own = [word for word in words(name) if not is_filler(word)]
    return None if len(own) != 1 or re.search(r"\d", name) else (_SPLITS | _OTHER_SPLITS).get(own[0])


def splits_in(name: str) -> set[str]:
    """The splits that whole words of the name stand for."""
    return {split for word in words(name) if (split := split_meant(word))}


def words(name: str) -> list[str]:
    """The words in lower case and without numbers: `trainSet_2` and `trainset` both give train and set."""
    found = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    matches = ((word, _RUN_TOGETHER.fullmatch(word)) for word in found)
    return [piece for word, both in matches for piece in (both.groups() if both else [word])]


def is_filler(word: str) -> bool:
    return bool(re.fullmatch(_FILLER, word))


def is_container(name: str) -> bool:
    """Whether a folder's name says only that it holds images, as `images` and `test_set1` do."""
    return bool(found := words(name)) and all(is_filler(word) or split_named(word) for word in found)


def holds_pictures(name: str) -> bool:
    """Whether a folder's name says that the pictures are in it, and nothing else. `part1` may be a client."""
    found = words(name)
    if any(map(_PICTURES.fullmatch, found)):
        return all(is_filler(word) or _PICTURES.fullmatch(word) for word in found)
    return bool(found) and all(map(is_filler, found)) and not re.search(r"\d", name)


def says_unlabelled(name: str) -> bool:
    return bool(_UNLABELLED.fullmatch("".join(word for word in words(name) if not is_filler(word))))


def is_placeholder(label: str) -> bool:
    """Whether it stands in for a hidden label, provided that no training image has it."""
    holds_images = is_container(label) and split_named(label) != TRAIN
    return holds_images or says_unlabelled(label) or bool(_PLACEHOLDER.fullmatch(label.lower()))


def split_of_folder(name: str) -> str | None:
    """The split of a folder whose name says nothing else, as `test`, `train_images` and `val2017` do."""
    return splits.pop() if is_container(name) and len(splits := splits_in(name)) == 1 else None


def listed(items: Iterable[object], limit: int = 10) -> str:
    return first_few(map(repr, items), limit)


def tidy(name: str) -> str:
    """One spelling of accents (macOS decomposes them) and of spaces, and valid Unicode whatever the file system."""
    name = name.encode(errors="surrogateescape").decode(errors="replace")
    return " ".join(unicodedata.normalize("NFC", name).split())


def fold(name: str) -> str:
    """What two spellings of one name share. A single letter keeps its case, as in a set of handwriting."""
    name = unicodedata.normalize("NFKC", tidy(name))
    name = name.rstrip(".") or name
    return name.casefold() if len(name) > 1 else name


def folded_list(typed: str) -> set[str]:
    return set(map(fold, typed.split(","))) - {""}


def number_names(names: Iterable[str], key: Callable[[str], str] = fold) -> tuple[tuple[str, ...], dict[str, int]]:
    """The distinct names in counting order (2 before 10), each in its commonest spelling; every spelling's index."""
    counts = Counter(names)
    commonest: dict[str, str] = {}
    for spelling, _ in counts.most_common():
        commonest.setdefault(key(spelling), tidy(spelling))
    ordered = sorted(commonest, key=lambda each: _counting_order(fold(commonest[each])))
    order = {each: index for index, each in enumerate(ordered)}
    return tuple(commonest[each] for each in ordered), {spelling: order[key(spelling)] for spelling in counts}


def _counting_order(name: str) -> tuple[list[int | str], str]:
    # natsort would move accented names, and with them the class numbers of stored runs.
    pieces = re.split(r"(\d{1,18})", name)
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)], name


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]", "", tidy(name).casefold())


def usual_column(columns: Sequence[str], usual: Sequence[str]) -> str | None:
    by_key = {column_key(column): column for column in columns}
    return next((by_key[name] for name in usual if name in by_key), None)


def named_column(key: str, chosen: str, columns: Sequence[str]) -> str:
    """The column that the config's `key` names."""
    if found := chosen if chosen in columns else usual_column(columns, [column_key(chosen)]):
        return found
    raise InputError(
        f"{key} = {chosen!r} is not a column that can hold the {key.removesuffix('-column')}."
        f"{did_you_mean(chosen, columns)} Choose from {listed(columns, limit=50)}."
    )
