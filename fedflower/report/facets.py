"""Share the groups out among panels, so that none has more lines than an eye can follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedflower.report.colours import Colours, colours_of
from fedflower.report.comparison import Comparison
from fedflower.report.drawing import MOST_PANELS
from fedflower.report.groups import Group, Item, bucket

_MOST_LINES = 10
_FEW_LINES = 5
_DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 3), (1, 3), (5, 1, 1, 1, 1, 1), (2, 2), (10, 1), (3, 5))


@dataclass(frozen=True)
class Series:
    group: Group
    label: str
    colour: str
    dashes: tuple[float, ...] = ()
    """They tell apart the settings of one method."""


@dataclass(frozen=True)
class Facet:
    title: str
    lines: list[Series]


def facets_of(comparison: Comparison) -> list[Facet]:
    """A panel for each baseline and its rivals, or each gossip group and its partners, then panels for the rest."""
    groups, colours = comparison.groups, colours_of(comparison.groups)
    if len(groups) == 1:  # the page's heading already names it
        return [Facet("", [Series(groups[0], "", colours[groups[0]])])]
    panels = [
        [chunk[0].baseline, *(duel.rival for duel in chunk)]
        for duels in bucket(comparison.duels, lambda duel: duel.baseline)
        for chunk in _chunks(duels, _MOST_LINES - 1)
    ] or [
        [duels[0].rival, *(duel.baseline for duel in duels)]
        for duels in bucket(comparison.bandwidth_duels, lambda duel: duel.rival)
    ]
    shown = {group for panel in panels for group in panel}
    panels += _panels_by_setting([group for group in groups if group not in shown])
    # No chart draws the later panels, so they need no search for plain methods.
    whole = [_with_plain_methods(panel, groups) for panel in panels[:MOST_PANELS]] + panels[MOST_PANELS:]
    return [_facet(panel, colours) for panel in whole]


def facets_by_setting(groups: Sequence[Group], colours: Colours | None = None) -> list[Facet]:
    colours = colours or colours_of(groups)
    return [_facet(panel, colours) for panel in _panels_by_setting(groups)]


def _panels_by_setting(groups: Sequence[Group]) -> list[list[Group]]:
    """Within a panel one setting varies: the method if that is one of those that need the fewest panels."""
    if len(groups) <= _FEW_LINES:
        panels = [list(groups)] if groups else []
    else:
        keys = dict.fromkeys(key for group in groups for key in group.traits)
        panels = min((_varying_only(groups, key) for key in keys), key=len)
        if 2 * len(panels) > len(groups):  # the settings vary together, so most lines would stand alone
            panels = [list(groups)]
    return [chunk for panel in panels for chunk in _chunks(panel, _MOST_LINES)]


def _chunks(items: list[Item], most: int) -> list[list[Item]]:
    size = math.ceil(len(items) / math.ceil(len(items) / most))
    return [items[start : start + size] for start in range(0, len(items), size)]


def _with_plain_methods(panel: list[Group], every: Sequence[Group]) -> list[Group]:
    """A method is read against the plain one that it builds on."""
    plain = [
        base
        for base in every
        if base.method.is_plain
        and base not in panel
        and any(
            not group.method.is_plain
            and (group.mode.uses_graph, group.method.reach) == (base.mode.uses_graph, base.method.reach)
            and group.has_task_of(base)
            for group in panel
        )
    ]
    return plain[:_FEW_LINES] + panel


def _varying_only(groups: Sequence[Group], key: str) -> list[list[Group]]:
    return bucket(groups, lambda group: group.describe(without=[key]))


def _facet(groups: Sequence[Group], colours: Colours) -> Facet:
    first, lines = groups[0], list[Series]()
    shared = {key for key, text in first.traits.items() if all(group.traits.get(key) == text for group in groups)}
    for group in groups:
        repeats = sum(line.colour == colours[group] for line in lines)
        lines.append(Series(group, group.describe(shared), colours[group], _DASHES[repeats % len(_DASHES)]))
    return Facet(first.describe_only(shared), lines)
