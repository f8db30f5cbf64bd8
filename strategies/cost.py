"""What a round will need, foreseen from what a strategy declares."""

from dataclasses import dataclass
from typing import Self

from .base import RoundStrategy
from .gossip import Gossip


@dataclass(frozen=True)
class RoundCost:
    """The figures are those before any compression."""

    clients: int
    clients_at_once: int
    models_received: float
    """How many a client that takes part gets, on average."""
    most_models_received: int
    traffic_bytes: float
    """Each transfer counts once."""
    stored_bytes: int
    """What lies on the server's disk."""

    @classmethod
    def of(cls, strategy: RoundStrategy, model_bytes: int) -> Self:
        traits, clients = strategy.traits(), strategy.clients_in_a_round
        stored = strategy.stored_bytes(model_bytes)
        if isinstance(strategy, Gossip):
            degrees = strategy.topology.step_degrees(1)
            received = float(degrees.mean())
            return cls(clients, clients, received, 1 + int(degrees.max()), clients * received * model_bytes, stored)
        if traits.is_baseline:
            return cls(clients, clients, 0.0, 1, 0.0, stored)
        if traits.sequential:
            return cls(clients, 1, 1.0, 1, clients * model_bytes, stored)
        return cls(clients, clients, 1.0, 1, 2 * clients * model_bytes, stored)
