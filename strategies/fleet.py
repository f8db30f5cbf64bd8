"""The clients of a run, and the nodes that host them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from flwr.app import RecordDict
from flwr.serverapp import Grid

from .arrays import Model
from .store import FileStore, Store

SAMPLING, DROPOUT, HYPERNETWORK = range(3)


class FleetError(RuntimeError):
    """The nodes that are connected cannot host the clients."""


class Fleet:
    """Clients 0..m-1, one on each node in the order of node ids. Subclass it to host them in another way.

    quorum: share of the clients asked that must answer, or the round raises QuorumError.
    dropout_rate: seeded chance that a client misses a round.
    evaluate_every: rounds between evaluations on the clients; 0 is never.
    folder: where models are kept between rounds; a temporary folder by default.
    """

    shares_disk = False

    def __init__(
        self,
        num_clients: int,
        *,
        seed: int = 0,
        quorum: float = 0.5,
        dropout_rate: float = 0.0,
        evaluate_every: int = 0,
        join_timeout: float = 300.0,
        folder: Path | None = None,
    ) -> None:
        if num_clients < 1 or not 0 <= quorum <= 1 or not 0 <= dropout_rate < 1:
            raise ValueError("num_clients must be at least 1, quorum in [0, 1] and dropout_rate in [0, 1)")
        self.num_clients = num_clients
        self.seed = seed
        self.quorum = quorum
        self.dropout_rate = dropout_rate
        self.evaluate_every = evaluate_every
        self.join_timeout = join_timeout
        self.store: Store = FileStore(folder)
        self.hosts: dict[int, int] = {}

    def generator(self, purpose: int, *keys: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(purpose, *keys)))

    def dropouts(self, server_round: int) -> set[int]:
        draws = self.generator(DROPOUT, server_round).random(self.num_clients)
        return set(np.flatnonzero(draws < self.dropout_rate).tolist())

    def refresh(self, grid: Grid) -> None:
        """Called before each round, to learn which node hosts which client."""
        deadline = time.monotonic() + self.join_timeout
        while not self.hosts:
            nodes = sorted(grid.get_node_ids())
            if len(nodes) >= self.num_clients:
                self.hosts = dict(enumerate(nodes[: self.num_clients]))
            elif time.monotonic() > deadline:
                raise FleetError(f"Only {len(nodes)} nodes connected, for {self.num_clients} clients.")
            else:
                time.sleep(0.1)

    def batches(self, clients: Sequence[int]) -> Iterator[tuple[int | None, list[int]]]:
        """(node, its clients) for each message, in client order. The node is None for clients that are offline."""
        for client in clients:
            yield self.hosts.get(client), [client]

    def evaluations(self, server_round: int) -> list[str]:
        """What the clients score after this round: any of "global", "validation" and "personalised"."""
        return ["global"] if self.evaluate_every and server_round % self.evaluate_every == 0 else []

    def why_absent(self, client: int) -> str:
        return "offline"

    def describe(self, clients: Sequence[int]) -> str:
        """Some clients, in a message."""
        return str(len(clients))

    def host_failed(self, cause: str) -> None:
        """Hook: a machine has failed, and not a client's own work. Unless this raises, the client misses its turn."""

    def question_begins(self, question: str) -> None:
        """Hook: a strategy is about to ask some clients."""

    def round_begins(self, server_round: int, clients: Sequence[int]) -> None:
        """Hook: these clients have been selected, and no message has gone out yet."""

    def round_ended(self, failures: Mapping[int, str], metrics: Mapping[int, Mapping[str, float]]) -> None:
        """Hook: how a round's training went, for a fleet that adapts its batches."""

    def attach(self, content: RecordDict, slot: int, client: int) -> None:
        """Hook: add an app's own records for one client to a message."""

    def attached_bytes(self, client: int) -> int:
        """Hook: how much of what `attach` adds counts as the client's download."""
        return 0

    def heard_from(self, client: int) -> None:
        """Hook: a client has answered a message of any kind."""

    def delivered(self, client: int) -> None:
        """Hook: the bytes of a message to this client have been counted."""

    def accept(self, server_round: int, client: int, model: Model, content: RecordDict, slot: int) -> None:
        """Hook: a client's trained model has passed its checks and will count."""
