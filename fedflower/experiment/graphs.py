"""The graph that a config names."""

import os

from fedflower.base.errors import InputError, did_you_mean
from fedflower.base.plugins import is_plugin, load_object
from fedflower.config import Config
from fedflower.topologies import KINDS, Topology, TopologyError, build, from_graph, from_text, read_topology, to_text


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
    if not config.traits.uses_graph or config.topology_data or config.topology in KINDS:
        return config
    try:
        return config.replace(topology_data=to_text(topology_of(config.replace(gossip_steps=1))))
    except TopologyError as error:
        raise InputError(f"topology = {config.topology!r}: {error}") from None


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
