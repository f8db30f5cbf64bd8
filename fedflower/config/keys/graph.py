"""The graph along which clients gossip."""

from collections.abc import Collection

from fedflower.config.keys.declaration import MAX_CLIENTS, Keys, Role, When, key

ON_A_GRAPH = When("the strategy uses a graph", lambda config, traits: traits.uses_graph)


def _on_kind(*kinds: str) -> When:
    return When(
        f"the graph is {' or '.join(kinds)}", lambda config, traits: traits.uses_graph and config.topology in kinds
    )


def _kinds() -> Collection[str]:
    from fedflower.topologies import KINDS  # late, since it imports scipy

    return KINDS


class GraphKeys(Keys):
    owner = "graph"

    topology: str = key(
        "exp", "The graph: a kind, or a file's path", Role.METHOD, read=ON_A_GRAPH,
        names=_kinds, plugin="function", path="operator", names_itself=True, changes_step_cost=False, min_length=1,
    )  # fmt: skip
    topology_degree: int = key(
        4, "Neighbours of a client", Role.METHOD, read=_on_kind("random-regular", "small-world"), ge=1, le=MAX_CLIENTS
    )
    topology_rewiring: float = key(
        0.1, "Chance that an edge is moved", Role.METHOD, read=_on_kind("small-world"), ge=0, le=1
    )
    topology_data: str = key(
        "", "A graph file's content; fedflower fills it in, so that the run needs no file", Role.METHOD,
        read=ON_A_GRAPH, stays_on_server=True, changes_step_cost=False,
    )  # fmt: skip
    gossip_steps: int = key(1, "Mixing steps per round (multi-gossip)", Role.METHOD, read=ON_A_GRAPH, ge=1, le=64)
