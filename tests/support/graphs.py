import numpy as np


def links_of(topology):
    """Each as (sender, receiver)."""
    names = topology.node_names
    return {(names[j], names[i]) for i, j in np.argwhere(topology.matrix().toarray()) if i != j}


def edges_of(topology):
    return set(map(frozenset, links_of(topology)))
