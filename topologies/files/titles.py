"""What the names of an edge list's columns say."""

import re
from collections.abc import Sequence
from itertools import permutations

# In order of certainty: beside `source` and `target`, `start` and `end` are times.
_END_WORDS = (
    ({"source", "src"}, {"target", "dst", "dest", "destination"}),
    ({"from", "sender", "origin"}, {"to", "receiver", "destination", "dest"}),
    ({"start"}, {"end"}),
)
_SOURCE_WORDS, _TARGET_WORDS = (set().union(*words) for words in zip(*_END_WORDS, strict=True))
_WEIGHT = re.compile(r"((edge|link|mixing|gossip)[ _.-]?)?weights?( ?[(\[].*)?", re.IGNORECASE)
_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?")
_ORDINAL = re.compile(r"(\w{3,}?)[ _-]?(\d+|[a-c])")


def edge_columns(titles: Sequence[str]) -> list[tuple[int, int]]:
    """The pairs of columns that are most plainly named as an edge's two ends."""
    words = [words_in(title) for title in titles]
    ends = [at for at, found in enumerate(words) if found & (_SOURCE_WORDS | _TARGET_WORDS)][:20]
    by_certainty: dict[tuple[bool, bool, int], list[tuple[int, int]]] = {}
    for pair in permutations(ends, 2):
        source, target = (words[at] for at in pair)
        if source & _SOURCE_WORDS and target & _TARGET_WORDS:
            tiers = (tier for tier, (one, other) in enumerate(_END_WORDS) if source & one and target & other)
            differ = source - _SOURCE_WORDS != target - _TARGET_WORDS
            by_certainty.setdefault((differ, len(source) > 1, next(tiers, len(_END_WORDS))), []).append(pair)
    return numbered_pair(titles) if not by_certainty else by_certainty[min(by_certainty)]


def numbered_pair(titles: Sequence[str]) -> list[tuple[int, int]]:
    """The two columns with titles such as `node1,node2` or `Site A,Site B`. Three of a kind head a matrix."""
    ordinals = [(match[1], match[2], at) for at, title in enumerate(titles) if (match := _ordinal(title))]
    for stem, *_ in ordinals[:20]:
        alike = sorted((ordinal, at) for other, ordinal, at in ordinals if other == stem)
        if [ordinal for ordinal, _ in alike] in (["1", "2"], ["a", "b"]):
            return [(alike[0][1], alike[1][1])]
    return []


def stem_of(title: str) -> str:
    """The title without its number: `node` for `Node 1`."""
    match = _ordinal(title)
    return match[1] if match else title.lower()


def words_in(title: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", title)}


def names_weight(title: str) -> bool:
    return bool(_WEIGHT.fullmatch(title))


def names_index(title: str) -> bool:
    """Whether it is what pandas and R write above the row numbers."""
    return bool(_INDEX.fullmatch(title))


def _ordinal(title: str) -> re.Match[str] | None:
    return _ORDINAL.fullmatch(title.lower())
