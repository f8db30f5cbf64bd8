"""Gossip graphs, their mixing weights and their spectra.

>>> ring = build("ring", 16)
>>> ring.row(0)[0].tolist(), round(ring.lambda_, 4)
([0, 1, 15], 0.9493)
"""

from .checks import MAX_NODES, TopologyError
from .files import read_topology
from .kinds import KINDS, build
from .spectra import kappa, monotone_kappa
from .text import from_text, to_text
from .topology import Topology
from .weights import from_graph, from_matrix

__all__ = [
    "KINDS",
    "MAX_NODES",
    "Topology",
    "TopologyError",
    "build",
    "from_graph",
    "from_matrix",
    "from_text",
    "kappa",
    "monotone_kappa",
    "read_topology",
    "to_text",
]
