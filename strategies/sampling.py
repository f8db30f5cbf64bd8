"""Strategies under which only some clients train in a round."""

from decimal import Decimal
from typing import ClassVar

from .base import RoundStrategy
from .fleet import SAMPLING, Fleet


def sample_size(num_clients: int, fraction_train: float, clients_per_round: int = 0) -> int:
    """The count if above 0, else the fraction rounded half up, and at least 1."""
    if not 0 < fraction_train <= 1 or not 0 <= clients_per_round <= num_clients:
        raise ValueError(f"fraction_train must be in (0, 1] and clients_per_round in [0, {num_clients}]")
    # In decimal, since 0.285 * 100 is 28.499999999999996 in binary.
    return clients_per_round or max(1, int(Decimal(str(fraction_train)) * num_clients + Decimal("0.5")))


class SamplingStrategy(RoundStrategy):
    """Draws each round's clients uniformly without replacement, from the fleet's seed and the round.

    In a run of fedflower's own, the config decides what the constructor's arguments leave at their defaults.
    """

    samples_clients = True
    config_keys: ClassVar[tuple[str, ...] | None] = ("fraction-train", "clients-per-round")

    def __init__(self, fleet: Fleet | int, fraction_train: float = 1.0, clients_per_round: int = 0) -> None:
        super().__init__(fleet)
        if self.config and (fraction_train, clients_per_round) == (1.0, 0):
            fraction_train, clients_per_round = self.config.fraction_train, self.config.clients_per_round
        self.sample_size = sample_size(self.fleet.num_clients, fraction_train, clients_per_round)

    @property
    def clients_in_a_round(self) -> int:
        return self.sample_size

    def select(self, server_round: int) -> list[int]:
        rng = self.fleet.generator(SAMPLING, server_round)
        return sorted(rng.choice(self.fleet.num_clients, self.sample_size, replace=False).tolist())
