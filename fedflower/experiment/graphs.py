"""The graph that a config names."""

import os
from collections.abc import Sequence
from functools import lru_cache

from fedflower.base.errors import InputError, did_you_mean
from fedflower.base.plugins import is_plugin, load_object
from fedflower.base.text import first_few
from fedflower.config import Config
from fedflower.data.names import fold
from fedflower.topologies import KINDS, Topology, TopologyError, build, from_graph, from_text, read_topology, to_text

_REREAD = 'Set topology-data = "" to build the graph from `topology`.'
_decoded = lru_cache(maxsize=2)(from_text)  # a run asks for its graph at every step of its preparation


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
    if config.traits.uses_graph and config.topology_data:
        _check_direction(config)
    if not config.traits.uses_graph or config.topology_data or config.topology in KINDS:
        return config
    try:
        return config.replace(topology_data=to_text(topology_of(config.replace(gossip_steps=1))))
    except TopologyError as error:
        raise InputError(f"topology = {config.topology!r}: {error}") from None


def match_graph_to_names(config: Config, names: Sequence[str]) -> Config:
    """Embed a user's graph so that client i, who is called `names[i]`, has the node of that name. For new runs only.

    Nodes that merely count from 0 or 1 are not names: they go to the clients in rising order.
    """
    config = with_embedded_topology(config)
    if not (names and config.traits.uses_graph and config.topology_data):
        return config
    graph = _embedded(config)
    try:
        matched = graph.reordered(_node_of_each_client(graph.node_names, names))
        return config if matched is graph else config.replace(topology_data=to_text(matched))
    except TopologyError as error:
        raise InputError(f"topology = {config.topology!r}: {error}") from None


def with_stored_graph(config: Config, stored: Config) -> Config:
    """Embed the config's graph as a stored run has it, if the two differ only in the order of their nodes."""
    config = with_embedded_topology(config)
    if config.topology_data and stored.topology_data and _embedded(config).equals(_embedded(stored)):
        return config.replace(topology_data=stored.topology_data)
    return config


def _node_of_each_client(nodes: Sequence[str], clients: Sequence[str]) -> list[int]:
    node_keys, client_keys = _match_keys(nodes, "nodes"), _match_keys(clients, "clients")
    if node_keys.keys() == client_keys.keys():
        return [node_keys[key] for key in client_keys]
    if len(nodes) == len(clients):
        from_zero, from_one = ([str(first + client) for client in range(len(nodes))] for first in (0, 1))
        if node_keys.keys() == set(from_zero):
            return [node_keys[key] for key in from_zero]
        # Beside the clients 1, 2 and 5, node 2 is a name, and so is node 3.
        clients_are_counted = client_keys.keys() == set(from_zero) or not all(map(str.isdecimal, client_keys))
        if node_keys.keys() == set(from_one) and clients_are_counted:
            return [node_keys[key] for key in from_one]
        if all(node.startswith("(") for node in nodes):  # the coordinates in networkx's lattices
            return list(range(len(nodes)))
    lone_nodes = [nodes[node] for key, node in node_keys.items() if key not in client_keys]
    lone_clients = [clients[client] for key, client in client_keys.items() if key not in node_keys]
    raise TopologyError(
        f"Nodes are matched to clients by name.{_listed('No client is called', lone_nodes)}"
        f"{did_you_mean(lone_nodes[0], lone_clients) if lone_nodes else ''}"
        f"{_listed('The graph has no node for', lone_clients)} "
        f"Give the nodes the clients' names, or number them from 0, which is the client {clients[0]!r}."
    )


def _match_keys(names: Sequence[str], what: str) -> dict[str, int]:
    """Each name's position, under what its spellings share: `Oslo` is `oslo`, and `007` is `7`."""
    positions: dict[str, int] = {}
    for position, name in enumerate(names):
        key = (name.lstrip("0") or "0") if name.isdecimal() else fold(name)
        if (other := positions.setdefault(key, position)) != position:
            raise TopologyError(f"The {what} {names[other]!r} and {name!r} look alike. Give them distinct names.")
    return positions


def _listed(opening: str, names: Sequence[str]) -> str:
    return f" {opening} {first_few(map(repr, names), 5)}." if names else ""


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
            return read_topology(path, directed=config.traits.directed)
        except TopologyError as error:
            raise InputError(str(error)) from None
    if is_plugin(name):
        return _from_plugin(name, config.num_clients, config.traits.directed)
    raise InputError(
        f"topology = {name!r} is not a kind, a file or module:function.{did_you_mean(name, KINDS)} "
        f"Kinds: {', '.join(KINDS)}."
    )


def _from_plugin(spec: str, num_clients: int, directed: bool) -> Topology:
    make_graph = load_object(spec, "topology")
    try:
        graph = make_graph(num_clients)
    except Exception as error:
        raise InputError(
            f"topology = {spec!r} failed ({type(error).__name__}: {error}). "
            "It must take the number of clients, and return a networkx graph."
        ) from None
    try:
        return from_graph(graph, name=spec, directed=directed)
    except TopologyError as error:
        raise InputError(f"topology = {spec!r}: {error}") from None


def _embedded(config: Config) -> Topology:
    try:
        topology = _decoded(config.topology_data)
    except TopologyError as error:
        raise InputError(f"topology-data: {error} {_REREAD}") from None
    # A run's config.toml, reused with another `topology`, must not quietly keep the old graph.
    named = config.topology
    names_a_graph = named in KINDS or is_plugin(named) or os.path.isfile(named)
    if _came_from_user(topology) and names_a_graph and os.path.basename(named) != topology.name:
        raise InputError(f"topology = {named!r}, but topology-data holds the graph {topology.name!r}. {_REREAD}")
    return topology


def _check_direction(config: Config) -> None:
    """Refuse a graph stored for the other kind of strategy: a file is one graph to gossip, another to push-sum."""
    graph = _embedded(config)
    if graph.directed != config.traits.directed and (graph.directed or _came_from_user(graph)):
        stored, needed = ("directed", "undirected") if graph.directed else ("undirected", "directed")
        raise InputError(
            f"topology-data holds {graph.name!r} as it was read for {stored} links, but strategy = {config.strategy} "
            f"reads links as {needed}. {_REREAD}"
        )


def _came_from_user(topology: Topology) -> bool:
    return topology.name not in (*KINDS, "graph", "matrix")
