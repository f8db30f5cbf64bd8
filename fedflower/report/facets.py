"""Share the groups out among panels, so that none has more lines than an eye can follow."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedflower.report.comparison import Comparison
from fedflower.report.drawing import BLUE, ORANGE, colours
from fedflower.report.groups import Group, bucket

_MOST_LINES = 10
_FEW_LINES = 5
_PARTNER_COLOURS = {1: "#6fb1e4", 2: BLUE}


@dataclass(frozen=True)
class Series:
    group: Group
    label: str
    colour: str


@dataclass(frozen=True)
class Facet:
    title: str
    lines: list[Series]


def facets_of(comparison: Comparison) -> list[Facet]:
    """A panel for each gossip group and its FedAvg partners, then panels for the groups that are left."""
    if len(comparison.groups) == 1:  # the page's heading already names it
        return [Facet("", [Series(comparison.groups[0], "", BLUE)])]
    facets = []
    for pairs in bucket(comparison.pairs, lambda pair: pair.gossip):
        groups = [pairs[0].gossip, *(pair.fedavg for pair in pairs)]
        shades = [ORANGE, *(_PARTNER_COLOURS[pair.factor] for pair in pairs)]
        facets.append(_facet(groups, shades if len(set(shades)) == len(shades) else colours(len(groups))))
    shown = {line.group for facet in facets for line in facet.lines}
    facets += facets_by_setting([group for group in comparison.groups if group not in shown])
    return facets


def facets_by_setting(groups: Sequence[Group]) -> list[Facet]:
    """Within a panel one setting varies: the one that needs the fewest panels."""
    if len(groups) <= _FEW_LINES:
        panels = [list(groups)] if groups else []
    else:
        keys = dict.fromkeys(key for group in groups for key in group.traits)
        panels = min((_varying_only(groups, key) for key in keys), key=len)
        if 2 * len(panels) > len(groups):  # the settings vary together, so most lines would stand alone
            panels = [list(groups)]
    chunks = [panel[start : start + _MOST_LINES] for panel in panels for start in range(0, len(panel), _MOST_LINES)]
    return [_facet(chunk, colours(len(chunk))) for chunk in chunks]


def _varying_only(groups: Sequence[Group], key: str) -> list[list[Group]]:
    return bucket(groups, lambda group: group.describe(without=[key]))


def _facet(groups: Sequence[Group], shades: Sequence[str]) -> Facet:
    first = groups[0]
    shared = {key for key, text in first.traits.items() if all(group.traits.get(key) == text for group in groups)}
    lines = [Series(group, group.describe(shared), shade) for group, shade in zip(groups, shades, strict=True)]
    return Facet(first.describe_only(shared), lines)
