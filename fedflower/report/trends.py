"""Figures of the test score across settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from matplotlib.axes import Axes

from fedflower.report.colours import Colours, colours_of
from fedflower.report.curves import share_limits
from fedflower.report.drawing import (
    MOST_PANELS,
    MUTED,
    Chart,
    as_percent,
    as_whole_numbers,
    left_off,
    new_axes,
    wrapped,
)
from fedflower.report.groups import METHOD, Group, bucket
from fedflower.report.results import which_model
from fedflower.report.spread import Spread
from fedflower.report.verdict import BANDWIDTHS, BandwidthDuel

_MOST_LINES = 7
_MARKERS = "os^Dv*X"  # they tell apart the settings of one method
_MOST_ROWS = 16
_AXIS = {"test_accuracy": "Test accuracy", "balanced_accuracy": "Test balanced accuracy"}
_BARS = "Bars span the seeds, where there are several."


@dataclass(frozen=True)
class _Point:
    panel: str
    line: str
    x: float
    y: float
    low: float
    high: float
    colour: str


def final_accuracy_chart(groups: Sequence[Group], metric: str) -> Chart | None:
    scored = [(group, spread) for group in groups if (spread := group.score(metric))]
    if not 2 <= len(scored) <= _MOST_ROWS or all(len(group.runs) == 1 for group in groups):
        return None
    shades = colours_of(groups)
    labels = [wrapped(group.label, 28) for group, _ in scored]
    row_height = 0.1 + 0.15 * max(label.count("\n") + 1 for label in labels)
    axes = new_axes(x_label=_AXIS[metric], height=max(2.2, 0.8 + row_height * len(scored)))
    for row, (group, spread) in enumerate(scored):
        colour = shades[group]
        axes.hlines(row, spread.low, spread.high, color=colour, alpha=0.25, linewidth=6)
        axes.plot(spread.values, [row] * len(spread.values), "o", color=colour, markersize=3.5)
        axes.plot(spread.mean, row, "|", color=colour, markersize=12, markeredgewidth=1.6)
    axes.set_yticks(range(len(scored)), labels, parse_math=False)
    axes.set_ylim(len(scored) - 0.4, -0.6)
    as_percent(axes, "x")
    caption = f"A dot is one seed's score with {which_model(groups)}, and a tick their mean."
    return Chart.of("Each seed's score", caption, [axes])


def participation_chart(groups: Sequence[Group], metric: str) -> Chart | None:
    points, shades = [], colours_of(groups)
    has_several = len({group.method.at_any_reach for group in groups}) > 1
    for group in groups:
        if group.mode.is_centralized and (spread := group.score(metric)):
            share = int(group.settings["clients-per-round"]) / group.config.num_clients
            method = group.method.at_any_reach * has_several
            line = ", ".join(filter(None, [method, group.describe([METHOD, "num-clients", "clients-per-round"])]))
            points.append(
                _Point(group.describe_only(["num-clients"]), line, share, *_mean_and_range(spread), shades[group])
            )
    all_axes, remark = _draw(points, "Share of the clients in each round", _AXIS[metric], fewest=3)
    for axes in all_axes:
        as_percent(axes, "x")
        as_percent(axes)
    caption = f"A peak marks FedAvg's best share of clients. {_BARS}"
    return _chart("Accuracy against participation", caption + remark, all_axes)


def fleet_size_chart(groups: Sequence[Group], metric: str) -> Chart | None:
    ignored, shades = _moving_with_clients(groups), colours_of(groups)
    points = [
        _Point(
            group.task_label(ignored),
            _mode_at_any_size(group),
            group.config.num_clients,
            *_mean_and_range(spread),
            shades[group],
        )
        for group in groups
        if (spread := group.score(metric))
    ]
    if len({point.line for point in points}) == 1:
        points = [replace(point, panel=point.line, line=point.panel) for point in points]
    all_axes, remark = _draw(points, "Clients", _AXIS[metric])
    for axes in all_axes:
        as_whole_numbers(axes)
        as_percent(axes)
    caption = f"A falling line means worse in a larger fleet, whose clients may hold fewer images. {_BARS}"
    return _chart("Accuracy against fleet size", caption + remark, all_axes)


def mode_gap_chart(duels: Sequence[BandwidthDuel], shades: Colours | None = None) -> Chart | None:
    shades = shades or colours_of([duel.rival for duel in duels])
    ignored = _moving_with_clients(list(dict.fromkeys(duel.rival for duel in duels)))
    points = []
    for duel in sorted(duels, key=lambda duel: duel.factor):
        lead = duel.difference
        panel = ", ".join(filter(None, [f"At {BANDWIDTHS[duel.factor]}", duel.rival.task_label(ignored)]))
        gap, low, high = (-100 * (lead.mean if end is None else end) for end in (lead.mean, lead.high, lead.low))
        partner = duel.baseline.method
        line = duel.rival.mode_label + ("" if partner.is_plain else f" against {partner.at_any_reach}")
        points.append(_Point(panel, line, duel.rival.config.num_clients, gap, low, high, shades[duel.rival]))
    all_axes, remark = _draw(points, "Clients", "FedAvg minus gossip, points")
    for axes in all_axes:
        axes.axhline(0, color=MUTED, linewidth=0.9)
        as_whole_numbers(axes)
    caption = "Above zero FedAvg is ahead, on the test images. A bar is the verdict's interval."
    return _chart("The gap between the modes", caption + remark, all_axes)


def _mode_at_any_size(group: Group) -> str:
    """A sampled share stays the same as the fleet grows, though the count in the label does not."""
    count = group.settings.get("clients-per-round")
    if count is None or group.config.clients_per_round:
        return group.mode_label
    return group.mode_label.replace(f"-{count}", f" of {100 * group.config.fraction_train:g}%", 1)


def _mean_and_range(spread: Spread) -> tuple[float, float, float]:
    return spread.mean, spread.low, spread.high


def _moving_with_clients(groups: Sequence[Group]) -> set[str]:
    """A batch size that was chosen for each fleet size, and is no axis of its own, must not cut the lines."""
    is_tied = len({group.describe(["batch-size"]) for group in groups}) == len(groups)
    return {"num-clients", "batch-size"} if is_tied else {"num-clients"}


def _panels(points: Sequence[_Point], fewest: int) -> list[list[list[_Point]]]:
    every = [line for line in bucket(points, lambda p: (p.panel, p.line)) if len({p.x for p in line}) >= fewest]
    return [
        lines[start : start + _MOST_LINES]
        for lines in bucket(every, lambda line: line[0].panel)
        for start in range(0, len(lines), _MOST_LINES)
    ]


def _draw(points: Sequence[_Point], x_label: str, y_label: str, fewest: int = 2) -> tuple[list[Axes], str]:
    """Returns the panels, and what the caption must say of those that are left off."""
    all_axes, panels = [], _panels(points, fewest)
    for lines in panels[:MOST_PANELS]:
        axes = new_axes(lines[0][0].panel, x_label, y_label)
        for index, line in enumerate(lines):
            colour = line[0].colour
            marker = _MARKERS[sum(earlier[0].colour == colour for earlier in lines[:index])]
            x, y, low, high = zip(*sorted((p.x, p.y, p.low, p.high) for p in line), strict=True)
            axes.plot(x, y, marker=marker, color=colour, linewidth=1.5, markersize=4, label=line[0].line)
            axes.vlines(x, low, high, color=colour, alpha=0.35, linewidth=3)
        all_axes.append(axes)
    return all_axes, left_off(len(panels))


def _chart(title: str, caption: str, all_axes: Sequence[Axes]) -> Chart | None:
    if not all_axes:
        return None
    share_limits(all_axes)
    return Chart.of(title, caption, all_axes)
