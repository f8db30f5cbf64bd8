import numpy as np


def edges_of(topology):
    names = topology.node_names
    return {frozenset((names[i], names[j])) for i, j in np.argwhere(topology.matrix().toarray()) if i != j}
