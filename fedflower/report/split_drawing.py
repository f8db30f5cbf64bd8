"""The label heat map of a split."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedflower.base.text import shorten

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_NAMED_CLASSES = 30
_MAX_ANNOTATED = (16, 16)


def save_label_counts(file: Path, counts: np.ndarray, classes: Sequence[str]) -> None:
    from matplotlib.figure import Figure

    from fedflower.report.files import save_figure

    figure = Figure(figsize=(9, min(8, 2 + 0.25 * len(classes))), layout="constrained")
    draw_label_counts(figure.subplots(), counts, classes)
    save_figure(file, figure)


def draw_label_counts(axes: "Axes", counts: np.ndarray, classes: Sequence[str]) -> None:
    """Clients along x and classes along y, from `counts` (clients x classes).

    Beyond 200 clients a column is too thin to follow, so clients are grouped by their commonest class.
    """
    from matplotlib.ticker import MaxNLocator

    counts = np.asarray(counts)
    grouped = len(counts) > 200
    if grouped:
        counts = counts[np.lexsort((-counts.max(axis=1), counts.argmax(axis=1)))]
    darkest = max(1, counts.max())
    # Smoothing along the clients would also smear the classes, so thin columns are averaged here.
    starts = np.unique(np.linspace(0, len(counts), 500, endpoint=False, dtype=int))
    columns = np.add.reduceat(counts, starts) / np.diff(starts, append=len(counts))[:, None]
    extent = (-0.5, len(counts) - 0.5, len(classes) - 0.5, -0.5)
    image = axes.imshow(
        columns.T, cmap="Blues", vmin=0, vmax=darkest, aspect="auto", interpolation="nearest", extent=extent
    )
    axes.figure.colorbar(image, ax=axes, label="Images", ticks=MaxNLocator(integer=True))
    axes.grid(False)
    axes.set_xlabel("Clients, ordered by their commonest class" if grouped else "Client")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    named = range(0, len(classes), -(-len(classes) // _MAX_NAMED_CLASSES))
    axes.set_yticks(named, [shorten(classes[label]) for label in named], parse_math=False, usetex=False)
    if np.less_equal(counts.shape, _MAX_ANNOTATED).all():
        for client, label in np.argwhere(counts):
            colour = "white" if counts[client, label] > darkest / 2 else "black"
            axes.text(client, label, str(counts[client, label]), ha="center", va="center", color=colour, size="x-small")
