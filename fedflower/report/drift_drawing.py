"""The figure of how far twin runs drift apart."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure


class DriftCurves(NamedTuple):
    label: str
    rounds: Sequence[int]
    measures: Mapping[str, np.ndarray]


def drift_figure(columns: Mapping[str, Sequence[DriftCurves]]) -> Figure:
    """A column of panels per title, and a row per measure."""
    measures = list(next(iter(columns.values()))[0].measures)
    figure = Figure(figsize=(4.8 * len(columns), 7), layout="constrained")
    grid = figure.subplots(len(measures), len(columns), sharex=True, sharey="row", squeeze=False)
    for row, measure in zip(grid, measures, strict=True):
        row[0].set_ylabel(measure)
        for axes, settings in zip(row, columns.values(), strict=True):
            for setting in settings:
                axes.plot(setting.rounds, setting.measures[measure], marker="o", markersize=3, label=setting.label)
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].set_ylim(bottom=0)
    for top, bottom, title in zip(grid[0], grid[-1], columns, strict=True):
        top.set_title(title)
        bottom.set_xlabel("Round")
        for text in top.legend(frameon=False).get_texts():
            text.set_parse_math(False)
    return figure
