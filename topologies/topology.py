"""Who mixes with whom in each round, and with what weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from . import spectra
from .checks import TopologyError
from .mixing import Circulant, Directed, Row, Sparse, stack_rows


@dataclass(frozen=True, eq=False)
class Topology:
    """A mixing matrix A for each round: client i starts the round from the sum over j of A[i, j] * model j.

    Make one with `build`, `from_graph`, `from_matrix` or `read_topology`. Clients count from 0, rounds from 1.
    """

    name: str
    mixing: Circulant | Sparse = field(repr=False)
    node_names: tuple[str, ...] = field(repr=False)
    notes: tuple[str, ...] = ()
    steps: int = 1

    @property
    def num_clients(self) -> int:
        return self.mixing.size

    @property
    def directed(self) -> bool:
        """Whether it was read for push-sum: A[i, j] is the share that j sends to i, and rows need not sum to 1."""
        return isinstance(self.mixing, Directed)

    @property
    def period(self) -> int:
        """The number of steps after which the graph repeats, which is 1 for a fixed graph."""
        return self.mixing.period

    @property
    def lattice(self) -> tuple[int, ...]:
        """The shape that clients fill row by row: (rows, columns) on a torus, and otherwise (m,)."""
        return self.mixing.shape if isinstance(self.mixing, Circulant) else (self.num_clients,)

    @cached_property
    def degree(self) -> int:
        """The most neighbours that a client hears in one step, itself excluded."""
        return max(int(self.mixing.in_degrees(step).max()) for step in range(self.period))

    @cached_property
    def lambda_(self) -> float:
        """||A - 11'/m||, the factor by which one round shrinks disagreement at worst.

        If `directed`, it is the second largest magnitude of an eigenvalue, which is that factor in the long run.
        """
        value = min(self.mixing.lambda_(), 1.0) ** self.steps
        return 0.0 if value < spectra.ZERO_LAMBDA else value

    @property
    def spectral_gap(self) -> float:
        return 1 - self.lambda_

    def kappa(self, alpha: float = 0.5) -> float:
        return spectra.kappa(self.lambda_, alpha)

    def row(self, client: int, server_round: int = 1) -> Row:
        """The clients with a non-zero weight in `client`'s mix, ascending, and their float64 weights."""
        if not 0 <= client < self.num_clients:
            raise TopologyError(f"There is no client {client}. Choose from 0 to {self.num_clients - 1}.")
        return self.mixing.row(client, self._first_step(server_round), self.steps)

    def matrix(self, server_round: int = 1) -> csr_array:
        return stack_rows(self.mixing, self._first_step(server_round), self.steps)

    def step_degrees(self, server_round: int = 1) -> np.ndarray:
        """The number of models that each client receives in a round, were its steps taken one by one between peers."""
        first = self._first_step(server_round)
        return np.sum([self.mixing.in_degrees(step) for step in range(first, first + self.steps)], axis=0)

    def power(self, steps: int) -> "Topology":
        """The topology for multi-gossip, each of whose rounds applies the product of `steps` rounds of this one."""
        if steps < 1:
            raise TopologyError(f"A round needs at least 1 mixing step, not {steps}.")
        return self if steps == 1 else replace(self, steps=self.steps * steps)

    def reordered(self, order: Sequence[int]) -> "Topology":
        """The same graph, in which client i has the node that client `order[i]` had."""
        if list(order) == list(range(self.num_clients)):
            return self
        if sorted(order) != list(range(self.num_clients)) or not isinstance(self.mixing, Sparse):
            raise TopologyError("Only a graph from a file, a matrix or networkx can be reordered, each node once.")
        matrix = self.mixing.matrix[list(order)][:, list(order)]
        return replace(
            self, mixing=type(self.mixing)(matrix), node_names=tuple(self.node_names[node] for node in order)
        )

    def with_notes(self, *notes: str) -> "Topology":
        return replace(self, notes=(*self.notes, *notes))

    def equals(self, other: "Topology") -> bool:
        """Whether both give the same weights between the same named nodes, in whatever order."""
        is_same_kind = (self.period, self.directed) == (other.period, other.directed)
        if not is_same_kind or sorted(self.node_names) != sorted(other.node_names):
            return False
        position = {name: node for node, name in enumerate(other.node_names)}
        order = [position[name] for name in self.node_names]
        rounds = range(1, self.period + 1)
        return not any((self.matrix(r) != other.matrix(r)[order][:, order]).nnz for r in rounds)

    def _first_step(self, server_round: int) -> int:
        if server_round < 1:
            raise TopologyError(f"Rounds count from 1, so there is no round {server_round}.")
        return (server_round - 1) * self.steps


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))
