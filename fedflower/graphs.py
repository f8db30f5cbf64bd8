"""The graph that a config names, and its picture."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fedflower.config import Config
from fedflower.errors import InputError, did_you_mean
from fedflower.plugins import is_plugin, load_object
from fedflower.topologies import KINDS, Topology, TopologyError, build, from_graph, from_text, read_topology, to_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DRAWN_NODES = 128
_MAX_LABELLED_NODES = 36
_MATRIX_PIXELS = 128
_NODE_COLOUR, _EDGE_COLOUR = "#1f5fa8", "#6b7785"


def topology_of(config: Config) -> Topology:
    """The config's graph, with `gossip-steps` applied."""
    topology = _embedded(config) if config.topology_data else _named(config)
    if topology.num_clients != config.num_clients:
        raise InputError(
            f"topology = {config.topology!r} has {topology.num_clients} nodes, but num-clients = {config.num_clients}. "
            f"Set num-clients = {topology.num_clients}, or give the graph a node per client."
        )
    return topology.power(config.gossip_steps)


def with_embedded_topology(config: Config) -> Config:
    """Put a user's graph into `topology-data`, so that the run needs neither their file nor their code."""
    if config.strategy != "gossip" or config.topology_data or config.topology in KINDS:
        return config
    try:
        return config.replace(topology_data=to_text(topology_of(config.replace(gossip_steps=1))))
    except TopologyError as error:
        raise InputError(f"topology = {config.topology!r}: {error}") from None


def draw_topology(axes: "Axes", topology: Topology) -> None:
    """Draw one mixing step: as nodes and links while they can be told apart, beyond that as a matrix."""
    one_step = replace(topology, steps=1)
    if topology.num_clients <= _MAX_DRAWN_NODES:
        _draw_links(axes, one_step)
    else:
        _draw_matrix(axes, one_step)
    title = f"{topology.name}: {topology.num_clients:,} clients, degree {topology.degree:,}"
    axes.set_title(title + (", first step" if topology.period > 1 else ""), pad=10, parse_math=False)


def _named(config: Config) -> Topology:
    name = config.topology
    if name in KINDS:
        try:
            return build(
                name,
                config.num_clients,
                seed=config.seed,
                degree=config.topology_degree,
                rewiring=config.topology_rewiring,
            )
        except TopologyError as error:
            raise InputError(f"topology = {name!r}, topology-degree = {config.topology_degree}: {error}") from None
    if os.path.exists(path := os.path.expanduser(name)):
        try:
            return read_topology(path)
        except TopologyError as error:
            raise InputError(str(error)) from None
    if is_plugin(name):
        return _from_plugin(name, config.num_clients)
    raise InputError(
        f"topology = {name!r} is not a kind, a file or module:function.{did_you_mean(name, KINDS)} "
        f"Kinds: {', '.join(KINDS)}."
    )


def _from_plugin(spec: str, num_clients: int) -> Topology:
    make_graph = load_object(spec, "topology")
    try:
        graph = make_graph(num_clients)
    except Exception as error:
        raise InputError(
            f"topology = {spec!r} failed ({type(error).__name__}: {error}). "
            "It must take the number of clients, and return a networkx graph."
        ) from None
    try:
        return from_graph(graph, name=spec)
    except TopologyError as error:
        raise InputError(f"topology = {spec!r}: {error}") from None


def _embedded(config: Config) -> Topology:
    remedy = 'Set topology-data = "" to build the graph from `topology`.'
    try:
        topology = from_text(config.topology_data)
    except TopologyError as error:
        raise InputError(f"topology-data: {error} {remedy}") from None
    # A run's config.toml, reused with another `topology`, must not quietly keep the old graph.
    named = config.topology
    came_from_user = topology.name not in (*KINDS, "graph", "matrix")
    names_a_graph = named in KINDS or is_plugin(named) or os.path.isfile(named)
    if came_from_user and names_a_graph and os.path.basename(named) != topology.name:
        raise InputError(f"topology = {named!r}, but topology-data holds the graph {topology.name!r}. {remedy}")
    return topology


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
