"""One round's CKA as heat maps, CSV and JSON."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fedflower.analysis.cka_rounds import RoundSimilarity
from fedflower.analysis.output import label_axis, write_csv, write_png
from fedflower.runs.atomic import write_json

_UNDEFINED = {"facecolor": "white", "edgecolor": "0.45", "hatch": "xxxx", "linewidth": 0}
_MAX_ANNOTATED = 16
_DARK_BELOW = 0.85


def write_similarity(folder: Path, similarity: RoundSimilarity, last_round: int) -> None:
    """Write round-R-layers and round-R-clients, each as PNG and CSV, and round-R.json with the numbers of both.

    R has as many digits as `last_round`, so that the files, and the report's maps, are in order.
    """
    stem = f"round-{similarity.round:0{len(str(last_round))}}"
    clients = [str(client) for client in similarity.clients]
    models = [*clients, "server"]
    for name, rows, columns, values in (
        ("layers", clients, similarity.layers, similarity.against_server),
        ("clients", models, models, similarity.between_models),
    ):
        lines = ([row, *numbers] for row, numbers in zip(rows, _or_none(values), strict=True))
        write_csv(folder / f"{stem}-{name}.csv", ["client", *columns], lines)
    write_png(folder / f"{stem}-layers.png", _layers_figure(similarity, clients))
    write_png(folder / f"{stem}-clients.png", _clients_figure(similarity, models))
    write_json(folder / f"{stem}.json", summary(similarity))


def summary(similarity: RoundSimilarity) -> dict[str, Any]:
    """As JSON values, with null for what is undefined."""
    plain = ("round", "batches", "batch_size", "clients", "absent_clients", "layers")
    numbers = ("overall", "among_clients", "against_server", "between_models")
    return {name: getattr(similarity, name) for name in plain} | {
        name: _or_none(getattr(similarity, name)) for name in numbers
    }


def _or_none(values: np.ndarray | float) -> Any:
    return np.where(np.isnan(values), np.array(None), values).tolist()


def _layers_figure(similarity: RoundSimilarity, clients: list[str]) -> Figure:
    figure = Figure(figsize=(9, 3.2 + 0.22 * min(len(clients), 20)), layout="constrained")
    axes = _heat_map(figure, similarity.against_server)
    axes.set(title=f"Round {similarity.round}: each client against the server", xlabel="Layer", ylabel="Client")
    label_axis(axes.xaxis, similarity.layers, most=40)
    label_axis(axes.yaxis, clients, most=25)
    return figure


def _clients_figure(similarity: RoundSimilarity, models: list[str]) -> Figure:
    figure = Figure(figsize=(7, 5.8), layout="constrained")
    axes = _heat_map(figure, similarity.between_models)
    axes.set(title=f"Round {similarity.round}: mean CKA over layers", xlabel="Client", ylabel="Client")
    for axis in (axes.xaxis, axes.yaxis):
        label_axis(axis, models, most=25)
    return figure


def _heat_map(figure: Figure, values: np.ndarray) -> Axes:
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
    if max(values.shape) <= _MAX_ANNOTATED:
        for (row, column), value in np.ndenumerate(values):
            if not math.isnan(value):
                colour = "white" if value < _DARK_BELOW else "black"
                axes.text(column, row, f"{value:.3f}", ha="center", va="center", color=colour, size="x-small")
    return axes
