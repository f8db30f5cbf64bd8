"""Heat maps of CKA, and the confusion matrix."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Patch

from fedflower.base.text import shorten

_UNDEFINED = {"facecolor": "white", "edgecolor": "0.45", "hatch": "xxxx", "linewidth": 0}
_MAX_ANNOTATED_MODELS, _MAX_ANNOTATED_CLASSES = 16, 20
_DARK_BELOW = 0.85


def layers_figure(server_round: int, values: np.ndarray, clients: Sequence[str], layers: Sequence[str]) -> Figure:
    figure = Figure(figsize=(9, 3.2 + 0.22 * min(len(clients), 20)), layout="constrained")
    axes = _cka_map(figure, values)
    axes.set(title=f"Round {server_round}: each client against the server", xlabel="Layer", ylabel="Client")
    label_axis(axes.xaxis, layers, most=40)
    label_axis(axes.yaxis, clients, most=25)
    return figure


def clients_figure(server_round: int, values: np.ndarray, models: Sequence[str]) -> Figure:
    figure = Figure(figsize=(7, 5.8), layout="constrained")
    axes = _cka_map(figure, values)
    axes.set(title=f"Round {server_round}: mean CKA over layers", xlabel="Client", ylabel="Client")
    for axis in (axes.xaxis, axes.yaxis):
        label_axis(axis, models, most=25)
    return figure


def confusion_figure(counts: np.ndarray, classes: Sequence[str]) -> Figure:
    """Coloured by share of the true class, so that a small class is as visible as a large one."""
    figure = Figure(figsize=(7.5, 6.4), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(draw_confusion(axes, counts, classes, counts), ax=axes, label="Share of the true class")
    axes.set_title(f"Accuracy {counts.trace() / counts.sum():.1%} on {counts.sum():,} images")
    return figure


def draw_confusion(axes: Axes, counts: np.ndarray, classes: Sequence[str], numbers: np.ndarray) -> AxesImage:
    """`numbers` are written in the cells."""
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set(xlabel="Predicted class", ylabel="True class")
    for axis in (axes.xaxis, axes.yaxis):
        label_axis(axis, classes, most=30)
    if len(counts) <= _MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(numbers):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(numbers[row, column]), ha="center", va="center", color=colour, size="x-small")
    return image


def label_axis(axis: Axis, names: Sequence[str], most: int) -> None:
    """Name at most `most` evenly spaced cells of a heat map, the last among them."""
    cells = range(len(names) - 1, -1, -max(1, -(-len(names) // most)))[::-1]
    labels = [shorten(names[cell]) for cell in cells]
    room = 9 * axis.axes.bbox.width / axis.axes.figure.dpi
    is_crowded = axis is axis.axes.xaxis and len(labels) * max(map(len, labels)) > room
    axis.set_ticks(cells, labels, parse_math=False, usetex=False, size="small", rotation=90 if is_crowded else 0)


def _cka_map(figure: Figure, values: np.ndarray) -> Axes:
    """One scale for every round and run, stretched near 1 where trained models lie."""
    axes = figure.subplots()
    axes.patch.set(**_UNDEFINED)  # shows through the cells that are NaN
    colours = colormaps["viridis"].with_extremes(bad="none")
    scale = PowerNorm(3, vmin=0, vmax=1)
    image = axes.imshow(values.clip(0, 1), cmap=colours, norm=scale, aspect="auto", interpolation="nearest")
    figure.colorbar(image, ax=axes, label="CKA", ticks=[0, 0.5, 0.7, 0.8, 0.9, 0.95, 1])
    if np.isnan(values).any():
        key = Patch(label="Undefined: constant or not finite", **_UNDEFINED)  # type: ignore[arg-type]
        figure.legend(handles=[key], loc="outside lower right", frameon=False)
    if max(values.shape) <= _MAX_ANNOTATED_MODELS:
        for (row, column), value in np.ndenumerate(values):
            if not math.isnan(value):
                colour = "white" if value < _DARK_BELOW else "black"
                axes.text(column, row, f"{value:.3f}", ha="center", va="center", color=colour, size="x-small")
    return axes
