"""Which labels name one class, and which are in doubt."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import combinations

from fedflower.base.errors import InputError
from fedflower.base.text import first_few
from fedflower.data.names import fold

_SEPARATORS = re.compile(r"(?<=[^\W_])[\s_.\u2010-\u2015-]+(?=[^\W_])")
_NEGATIONS = {"no", "non", "not", "without", "un", "negative", "neg"}
_ALIKE = 0.82  # glioma and gliona are, horse and house are not
_MOST_NAMESAKES = 20


def class_key(name: str) -> str:
    """What the spellings of one class share: `No Tumor`, `no_tumor` and `notumor` give the same."""

    def kept(gap: re.Match[str]) -> str:
        is_before_number = gap.string[gap.end()].isdecimal()
        is_sign = is_before_number and len(gap[0]) > 1 and gap[0][-1] == "-"
        is_in_number = is_before_number and gap.string[gap.start() - 1].isdecimal()
        return " -" if is_sign else ("." if gap[0] == "." else " ") if is_in_number else ""

    return _SEPARATORS.sub(kept, fold(name))


def positions_among(classes: Sequence[str], names: Iterable[str]) -> list[int]:
    """Each name's index in `classes`, by the closest spelling that fits only one of them, or else -1."""
    lookups = []
    for spelt in (str, fold, class_key):
        keys = list(map(spelt, classes))
        counts = Counter(keys)
        lookups.append((spelt, {key: index for index, key in enumerate(keys) if counts[key] == 1}))
    return [next((index[spelt(name)] for spelt, index in lookups if spelt(name) in index), -1) for name in names]


def refuse_near_misses(held: Iterable[tuple[str, Hashable]]) -> None:
    """`held` pairs each class with a site or a split that has it. One that has both names tells that they differ."""
    holders, spelling = defaultdict(set), dict[str, str]()
    for name, holder in sorted(set(held), key=str):
        holders[spelling.setdefault(class_key(name), name)].add(holder)
    if len(set().union(*holders.values())) < 2:
        return
    namesakes = defaultdict(list)
    for name in holders:
        for variant in _shortened(name):
            namesakes[variant].append(name)
    pairs = {pair for names in namesakes.values() for pair in combinations(names[:_MOST_NAMESAKES], 2)}
    if near := sorted((a, b) for a, b in pairs if holders[a].isdisjoint(holders[b]) and _are_near(a, b)):
        raise InputError(
            f"{first_few((f'{a!r} and {b!r}' for a, b in near), 5, '; ')} may be one class, since no site or split has "
            f'both. If so, set class-names = "{near[0][1]}={near[0][0]}", and otherwise class-names = distinct.'
        )


def refuse_several_labels(labels: Collection[str], where: Callable[[str], str]) -> None:
    """Marks that also occur within names, such as commas and spaces, count only between the names of other classes."""
    known = set(map(class_key, labels))
    for label in labels:
        is_list = bool(re.search(r"[^\s;|]\s*[;|]\s*[^\s;|]|^[\[({].+[,'\"]\s*\S.*[\])}]$", label))
        for marks, enough in ((",(?! )", any), ("[,/+&]| and ", all), (r"\s", all)):
            parts = [class_key(part) for part in re.split(marks, label) if part.strip()]
            is_list |= len(parts) > 1 and enough(part in known for part in parts)
        if is_list and not re.fullmatch(r"\([^,]+,[^,]+\]|\[[^,]+,[^,]+\)|\[['\"][^'\"]*['\"]\]", label):
            raise InputError(
                f"{where(label)} has {label!r}, which looks like several labels, and an image can have only one. "
                "Keep one, or set class-names = distinct if that is the name of a class."
            )


def _words(name: str) -> list[str]:
    plain = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", plain).casefold())


def _shortened(name: str) -> set[str]:
    """Near names share one of these, so that not every pair of a long list need be compared."""
    words = _words(name)
    joined = "".join(words)
    less_a_letter = (joined[:at] + joined[at + 1 :] for at in range(len(joined)) if not joined[at].isdecimal())
    less_a_word = ("".join(words[:at] + words[at + 1 :]) for at in range(len(words)))
    return {joined, "".join(sorted(words)), *_singulars(joined), *less_a_letter, *less_a_word} - {""}


def _singulars(word: str) -> Iterator[str]:
    return (word.removesuffix(end) + stem for end, stem in (("s", ""), ("es", ""), ("ies", "y")) if word.endswith(end))


def _are_near(first: str, second: str) -> bool:
    shorter, longer = sorted((_words(first), _words(second)), key=lambda words: len("".join(words)))
    marks = (re.findall(r"\d+|[^\w\s.-]|[-_]$|^-", fold(name)) for name in (first, second))
    if next(marks) != next(marks) or len("".join(shorter)) < 3:
        return False
    only_shorter, only_longer = (
        [word for word in a if word not in b] for a, b in ((shorter, longer), (longer, shorter))
    )
    if not only_shorter:
        return _NEGATIONS.isdisjoint(only_longer) and all(len(word) > 2 for word in only_longer)
    one, other = "".join(only_shorter), "".join(only_longer)
    return (len(one) > 2 and one in _singulars(other)) or (
        len(one) > 3 and SequenceMatcher(None, one, other).ratio() >= _ALIKE
    )
