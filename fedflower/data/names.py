"""Names as people write them: of classes, clients, splits and columns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from fedflower.base.errors import InputError, did_you_mean

TRAIN, TEST, VALIDATION = "train", "test", "validation"
_SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
}

# Each in order of preference.
IMAGE_COLUMNS = ("file", "filename", "filepath", "path", "image", "img", "imagepath", "imagefile", "imagename", "photo")
LABEL_COLUMNS = ("label", "labels", "class", "classname", "labelname", "finelabel", "category", "target")
CLIENT_COLUMNS = ("client", "clientid", "owner", "user", "userid", "writerid", "site", "device", "partitionid")
SPLIT_COLUMNS = ("split", "subset", "set")


def split_named(name: str) -> str | None:
    return _SPLITS.get(name.strip().lower())


def tidy(name: str) -> str:
    """One spelling of accents (macOS decomposes them) and of spaces, and valid Unicode whatever the file system."""
    name = name.encode(errors="surrogateescape").decode(errors="replace")
    return " ".join(unicodedata.normalize("NFC", name).split())


def fold(name: str) -> str:
    """What two spellings of one name share. A single letter keeps its case, as in a set of handwriting."""
    name = unicodedata.normalize("NFKC", tidy(name))
    name = name.rstrip(".") or name
    return name.casefold() if len(name) > 1 else name


def number_names(names: Iterable[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """The distinct names in counting order (2 before 10), each in its commonest spelling; every spelling's index."""
    counts = Counter(names)
    commonest: dict[str, str] = {}
    for spelling, _ in counts.most_common():
        commonest.setdefault(fold(spelling), tidy(spelling))
    order = {folded: index for index, folded in enumerate(sorted(commonest, key=_counting_order))}
    return tuple(commonest[folded] for folded in order), {spelling: order[fold(spelling)] for spelling in counts}


def _counting_order(name: str) -> tuple[list[int | str], str]:
    pieces = re.split(r"(\d{1,18})", name)
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)], name


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]", "", tidy(name).casefold())


def usual_column(columns: Sequence[str], usual: Sequence[str]) -> str | None:
    by_key = {column_key(column): column for column in columns}
    return next((by_key[name] for name in usual if name in by_key), None)


def choose_column(key: str, chosen: str, columns: Sequence[str], usual: Sequence[str], fitting: Sequence[str]) -> str:
    """The column that the config's `key` names; else one with a usual name; else the only one of a fitting type."""
    listed = ", ".join(map(repr, columns))
    if chosen:
        if found := chosen if chosen in columns else usual_column(columns, [column_key(chosen)]):
            return found
        raise InputError(f"{key} = {chosen!r} is not a column.{did_you_mean(chosen, columns)} Columns: {listed}.")
    if found := usual_column(fitting, usual) or (fitting[0] if len(fitting) == 1 else None):
        return found
    raise InputError(f"Cannot tell which column holds the {key.removesuffix('-column')}. Set {key} to one of {listed}.")


def client_column(columns: Sequence[str], origin: object) -> str:
    if found := usual_column(columns, CLIENT_COLUMNS):
        return found
    raise InputError(
        f"partition = natural needs a column named client, and {origin} has only {', '.join(map(repr, columns))}. "
        "Add that column, or choose another partition."
    )
