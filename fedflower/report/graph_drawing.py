"""The picture of a gossip graph."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedflower.topologies import KINDS, Topology

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DRAWN_NODES = 128
_MAX_LABELLED_NODES = 36
_MATRIX_PIXELS = 128
_NODE_COLOUR, _EDGE_COLOUR = "#1f5fa8", "#6b7785"


def save_topology(file: Path, topology: Topology) -> None:
    from matplotlib.figure import Figure

    from fedflower.report.files import save_figure

    figure = Figure(figsize=(6, 6), layout="constrained")
    draw_topology(figure.subplots(), topology)
    save_figure(file, figure)


def draw_topology(axes: "Axes", topology: Topology) -> None:
    """Draw one mixing step: as nodes and links while they can be told apart, beyond that as a matrix."""
    one_step = replace(topology, steps=1)
    if topology.num_clients <= _MAX_DRAWN_NODES:
        _draw_links(axes, one_step)
    else:
        _draw_matrix(axes, one_step)
    title = f"{topology.name}: {topology.num_clients:,} clients, degree {topology.degree:,}"
    axes.set_title(title + (", first step" if topology.period > 1 else ""), pad=10, parse_math=False)


def _draw_links(axes: "Axes", topology: Topology) -> None:
    import networkx as nx
    from matplotlib.collections import LineCollection

    size = topology.num_clients
    graph = nx.Graph(topology.matrix() != 0)
    graph.remove_edges_from(list(nx.selfloop_edges(graph)))
    if len(topology.lattice) == 2:
        places, links = _torus_layout(topology.lattice, list(graph.edges))
    else:
        on_a_circle = size < 3 or topology.name in set(KINDS) - {"star", "random-regular"}
        layout = nx.circular_layout(graph) if on_a_circle else nx.kamada_kawai_layout(graph, weight=None)
        places = np.array([layout[node] for node in range(size)])
        links = [places[list(edge)] for edge in graph.edges]

    opacity = float(np.clip(12 / np.sqrt(1 + graph.number_of_edges()), 0.08, 0.9))
    axes.add_collection(LineCollection(links, colors=_EDGE_COLOUR, linewidths=0.9, alpha=opacity, zorder=1))
    _mark_one_way_links(axes, topology, places)
    axes.scatter(places[:, 0], places[:, 1], s=np.clip(1600 / size, 14, 90), color=_NODE_COLOUR, zorder=2)
    if size <= _MAX_LABELLED_NODES:
        for name, (x, y) in zip(topology.node_names, places, strict=True):
            angle = np.pi / 4 if len(topology.lattice) == 2 else np.arctan2(y, x)
            axes.annotate(
                name if len(name) <= 18 else name[:17] + "…",
                (x, y),
                xytext=(9 * np.cos(angle), 11 * np.sin(angle)),
                textcoords="offset points",
                ha="left" if np.cos(angle) > 0.1 else "right" if np.cos(angle) < -0.1 else "center",
                va="center",
                fontsize=8,
                parse_math=False,
            )
    axes.set_aspect("equal", adjustable="datalim")
    axes.margins(0.15)
    axes.set_axis_off()


def _mark_one_way_links(axes: "Axes", topology: Topology, places: np.ndarray) -> None:
    hears = (topology.matrix() != 0).astype(int)
    receivers, senders = (hears > hears.T).nonzero()
    if len(senders):
        way = places[receivers] - places[senders]
        tips = places[senders] + 0.65 * way
        arrow: dict[str, Any] = {"width": 0.003, "headwidth": 7, "headlength": 9, "headaxislength": 8, "scale": 37}
        axes.quiver(
            *tips.T, *(way.T / np.hypot(*way.T)), angles="xy", pivot="tip", color=_EDGE_COLOUR, zorder=1, **arrow
        )


def _torus_layout(shape: tuple[int, ...], edges: list[tuple[int, int]]) -> tuple[np.ndarray, list[np.ndarray]]:
    """A flat lattice, on which a link that wraps around is a stub at each end."""
    rows, columns = np.indices(shape).reshape(2, -1)
    places = np.column_stack([columns, -rows]).astype(float)
    links = []
    for edge in edges:
        start, end = places[list(edge)]
        stub = np.sign(end - start) / 2
        is_wrapped = abs(end - start).max() > 1
        links += [[start, start - stub], [end, end + stub]] if is_wrapped else [[start, end]]
    return places, list(np.array(links))


def _draw_matrix(axes: "Axes", topology: Topology) -> None:
    from matplotlib.colors import ListedColormap

    size = topology.num_clients
    # A pixel is filled if any of its clients are linked, so that a thin band survives at any size.
    linked = np.zeros((_MATRIX_PIXELS, _MATRIX_PIXELS), dtype=bool)
    for client in range(size):
        linked[client * _MATRIX_PIXELS // size, topology.row(client)[0] * _MATRIX_PIXELS // size] = True
    colours = ListedColormap(["white", _NODE_COLOUR])
    axes.imshow(linked, cmap=colours, vmin=0, vmax=1, extent=(0, size, size, 0), interpolation="nearest")
    axes.spines[:].set_position(("outward", 3))
    axes.grid(False)
    axes.set(xlabel="Sending client", ylabel="Receiving client")
