"""Figures of a metric as training goes on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from fedflower.base.machine import in_time
from fedflower.report.colours import colours_of
from fedflower.report.digest import Digest
from fedflower.report.drawing import INK, MOST_PANELS, Chart, as_percent, as_whole_numbers, left_off, new_axes
from fedflower.report.facets import Facet, Series
from fedflower.report.groups import Group
from fedflower.report.spread import hann_smoothed

_MARKED_POINTS = 12
_WIDE_RANGE = 5


@dataclass(frozen=True)
class XAxis:
    """An x axis: what has been spent by the end of each round."""

    label: str
    fields: tuple[str, ...]
    """A round spends the largest of these, or else 1."""
    unit: str | None = None


@dataclass(frozen=True)
class Curve:
    title: str
    reading: str
    metric: str
    label: str
    cost: XAxis
    scale: Literal["linear", "log", "percent"] = "linear"


@dataclass(frozen=True)
class _Trace:
    line: Series
    x: np.ndarray
    seeds: np.ndarray  # seeds x points


_ROUNDS = XAxis("Round", ())
_TRAFFIC = XAxis("Traffic of the busiest node", ("bytes_server", "bytes_busiest_client"), "B")
_COMPUTE = XAxis("Images trained, by all clients", ("images_trained",), "")
_TIME = XAxis("Simulated time", ("simulated_seconds",), "s")

CURVES = {
    "accuracy-by-round": Curve(
        "Accuracy by round", "The global model on the test images: higher is better.",
        "test_accuracy", "Test accuracy", _ROUNDS, "percent",
    ),
    "accuracy-by-bytes": Curve(
        "Accuracy by traffic", "Further left is cheaper for the busiest node: the server, or under gossip a client.",
        "test_accuracy", "Test accuracy", _TRAFFIC, "percent",
    ),
    "accuracy-by-compute": Curve(
        "Accuracy by compute", "Further left reaches the same accuracy with less training.",
        "test_accuracy", "Test accuracy", _COMPUTE, "percent",
    ),
    "accuracy-by-time": Curve(
        "Accuracy by time", "Further left reaches the same accuracy sooner on these links.",
        "test_accuracy", "Test accuracy", _TIME, "percent",
    ),
    "personalised-accuracy": Curve(
        "Personalised accuracy", "Each client's own model on its own label mix: not comparable with test accuracy.",
        "personalised_accuracy", "Personalised accuracy", _ROUNDS, "percent",
    ),
    "test-loss": Curve(
        "Test loss", "The global model on the test images: lower is better.", "test_loss", "Test loss", _ROUNDS,
    ),
    "training-loss": Curve(
        "Training loss", "The clients' loss on their own images as they train; skewed labels make it low.",
        "train_loss", "Training loss", _ROUNDS,
    ),
    "generalization-gap": Curve(
        "Generalization gap", "Test loss minus the same model's loss on training images: a rise means overfitting.",
        "generalization_gap", "Generalization gap", _ROUNDS,
    ),
    "consensus-distance": Curve(
        "Consensus distance", "Mean squared distance of the clients' models from their mean: lower is more alike.",
        "consensus_distance", "Consensus distance", _ROUNDS, "log",
    ),
}  # fmt: skip


def by_metric(curve: Curve, metric: str) -> Curve:
    """A curve of accuracy shows the balanced one where verdicts go by that."""
    if curve.metric != "test_accuracy" or metric == curve.metric:
        return curve
    return replace(curve, title=f"Balanced {curve.title.lower()}", metric=metric, label="Test balanced accuracy")


def curve_chart(curve: Curve, facets: Sequence[Facet], smooth: int) -> Chart | None:
    shown = [facet for facet in facets if any(curve.metric in run.columns for run in _runs_in(facet))]
    panels = [
        (facet.title, traces)
        for facet in shown[:MOST_PANELS]
        if (traces := [trace for line in facet.lines if (trace := _trace(line, curve, smooth))])
    ]
    if not panels:
        return None
    every = [trace for _, traces in panels for trace in traces]
    all_axes = [new_axes(title, curve.cost.label, curve.label) for title, _ in panels]
    ends = [trace.x[-1] for trace in every]
    log_x = curve.cost.unit is not None and max(ends) > _WIDE_RANGE * min(ends)
    low, high = min(trace.seeds.min() for trace in every), max(trace.seeds.max() for trace in every)
    log_y = curve.scale == "log" and 0 < _WIDE_RANGE**2 * low < high
    for axes, (_, traces) in zip(all_axes, panels, strict=True):
        for trace in traces:
            _draw_trace(axes, trace)
        _set_scales(axes, curve, log_x, log_y)
    share_limits(all_axes)
    caption = curve.reading
    if any(len(trace.seeds) > 1 for trace in every):
        caption += " Lines are means; bands span the seeds."
    if smooth > 1:
        caption += f" Smoothed over {smooth} rounds."
    if any(trace.line.group.diverged for trace in every):
        is_score = curve.scale == "percent"
        caption += " A seed that diverged " + ("goes on as a random guess." if is_score else "is left out.")
    return Chart.of(curve.title, caption + left_off(len(shown)), all_axes)


def client_accuracy_chart(groups: Sequence[Group]) -> Chart | None:
    colours = colours_of(groups)
    scored = [group for group in groups if group.runs[0].client_spans]
    all_axes = []
    for group in scored[:MOST_PANELS]:
        run = group.runs[0]
        by_round = run.client_spans
        low, median, high = np.array(list(by_round.values())).T
        axes = new_axes(f"{group.label}, seed {run.config.seed}" if len(groups) > 1 else "", "Round", "Test accuracy")
        marker = "o" if len(by_round) <= _MARKED_POINTS else ""
        _draw_band(axes, np.array(list(by_round)), low, high, colours[group])
        axes.plot(list(by_round), median, color=colours[group], marker=marker, markersize=3, label="Median client")
        if whole := run.curve("test_accuracy"):
            axes.plot(list(whole), list(whole.values()), color=INK, marker=marker, markersize=3, label="Global model")
        as_percent(axes)
        as_whole_numbers(axes)
        all_axes.append(axes)
    if not all_axes:
        return None
    share_limits(all_axes)
    caption = "Each client's model after its local training, on the test images; the band spans worst to best client."
    return Chart.of("Accuracy of the clients' models", caption + left_off(len(scored)), all_axes)


def share_limits(all_axes: Sequence[Axes]) -> None:
    """Give the panels the same limits, so that their heights can be compared."""
    lows, highs = zip(*(axes.get_ylim() for axes in all_axes), strict=True)
    for axes in all_axes:
        axes.set_ylim(min(lows), max(highs))


def _runs_in(facet: Facet) -> list[Digest]:
    return [run for line in facet.lines for run in line.group.completed]


def _trace(line: Series, curve: Curve, smooth: int) -> _Trace | None:
    """Over the rounds that every seed has a value for, so that no mean jumps as a seed drops out."""
    group = line.group
    by_seed = [values for run in group.completed if (values := run.curve(curve.metric))]
    rounds = np.array(sorted(set.intersection(*map(set, by_seed))) if by_seed else [], dtype=int)
    if not len(rounds):
        return None
    if curve.scale == "percent":
        by_seed += [dict.fromkeys(rounds.tolist(), group.chance) | run.curve(curve.metric) for run in group.diverged]
    whole = [run for run in group.completed if run.rounds_done >= rounds[-1]]  # some may have ended early
    spent = np.mean([_spent(run, curve.cost)[rounds - 1] for run in whole], axis=0)
    seeds = [hann_smoothed(rounds, np.array([values[number] for number in rounds]), smooth) for values in by_seed]
    return _Trace(line, spent, np.array(seeds)) if spent[-1] else None


def _spent(run: Digest, cost: XAxis) -> np.ndarray:
    columns = [np.nan_to_num(run.column(name)) for name in cost.fields] or [np.ones(run.rounds_done)]
    return np.cumsum(np.max(columns, axis=0))


def _draw_trace(axes: Axes, trace: _Trace) -> None:
    colour, marker = trace.line.colour, "o" if len(trace.x) <= _MARKED_POINTS else ""
    mean = trace.seeds.mean(axis=0)
    style = (0, trace.line.dashes) if trace.line.dashes else "-"
    axes.plot(trace.x, mean, color=colour, ls=style, linewidth=1.5, marker=marker, markersize=3, label=trace.line.label)
    if len(trace.seeds) > 1:
        _draw_band(axes, trace.x, trace.seeds.min(axis=0), trace.seeds.max(axis=0), colour)


def _draw_band(axes: Axes, x: np.ndarray, low: np.ndarray, high: np.ndarray, colour: str) -> None:
    if len(x) == 1:
        axes.vlines(x, low, high, color=colour, alpha=0.3, linewidth=6)
    else:
        axes.fill_between(x, low, high, color=colour, alpha=0.16, linewidth=0)


def _set_scales(axes: Axes, curve: Curve, log_x: bool, log_y: bool) -> None:
    if log_x:
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.xaxis.label.set_text(f"{curve.cost.label} (log scale)")
    elif curve.cost.unit is None:
        as_whole_numbers(axes)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5))
    if curve.cost.unit is not None:
        as_time = FuncFormatter(lambda seconds, _: in_time(seconds))
        axes.xaxis.set_major_formatter(as_time if curve.cost is _TIME else EngFormatter(curve.cost.unit))
    if curve.scale == "percent":
        as_percent(axes)
    elif log_y:
        axes.set_yscale("log")
