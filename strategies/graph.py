"""What the strategies need of a graph."""

from typing import Protocol

import numpy as np

from .transport.messages import Mixture


class Graph(Protocol):
    """What gossip needs of a topology; `fedflower.topologies` builds them.

    `row` gives the clients that one hears. A graph whose rows do not sum to 1 says so with a true `directed` attribute.
    """

    @property
    def num_clients(self) -> int: ...

    @property
    def period(self) -> int: ...

    def row(self, client: int, server_round: int) -> Mixture: ...

    def step_degrees(self, server_round: int) -> np.ndarray: ...
