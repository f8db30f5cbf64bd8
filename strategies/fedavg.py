"""FedAvg: sample clients, let each train from the global model, average what they return."""

from collections.abc import Iterator
from decimal import Decimal
from typing import ClassVar, Literal

from .arrays import Average, Model
from .base import RoundStrategy
from .exchange import Update
from .fleet import SAMPLING, Fleet


def sample_size(num_clients: int, fraction_train: float, clients_per_round: int = 0) -> int:
    """The count if above 0, else the fraction rounded half up, and at least 1."""
    if not 0 < fraction_train <= 1 or not 0 <= clients_per_round <= num_clients:
        raise ValueError(f"fraction_train must be in (0, 1] and clients_per_round in [0, {num_clients}]")
    # In decimal, since 0.285 * 100 is 28.499999999999996 in binary.
    return clients_per_round or max(1, int(Decimal(str(fraction_train)) * num_clients + Decimal("0.5")))


class SamplingStrategy(RoundStrategy):
    """Draws each round's clients uniformly without replacement, from the fleet's seed and the round."""

    samples_clients = True
    config_keys: ClassVar[tuple[str, ...] | None] = ("fraction-train", "clients-per-round")

    def __init__(self, fleet: Fleet | int, fraction_train: float = 1.0, clients_per_round: int = 0) -> None:
        super().__init__(fleet)
        self.sample_size = sample_size(self.fleet.num_clients, fraction_train, clients_per_round)

    def select(self, server_round: int) -> list[int]:
        rng = self.fleet.generator(SAMPLING, server_round)
        return sorted(rng.choice(self.fleet.num_clients, self.sample_size, replace=False).tolist())


class FedAvg(SamplingStrategy):
    """w = sum_i p_i w_i over the clients that answered, with p_i uniform or in proportion to their examples."""

    name, label = "fedavg", "FedAvg"
    config_keys = ("fraction-train", "clients-per-round", "weighting")

    def __init__(
        self,
        fleet: Fleet | int,
        fraction_train: float = 1.0,
        clients_per_round: int = 0,
        weighting: Literal["uniform", "examples"] = "uniform",
    ) -> None:
        super().__init__(fleet, fraction_train, clients_per_round)
        if weighting not in ("uniform", "examples"):
            raise ValueError(f"weighting must be 'uniform' or 'examples', not {weighting!r}")
        self.weighting = weighting

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        average = Average()
        for update in updates:
            # A client without examples only returns the global model, which would damp the others' step.
            average.add(update.model, update.examples if self.weighting == "examples" else float(update.examples > 0))
        self.training.check_quorum()
        if not average.weight:
            return None
        model = average.result()
        self.store_single(server_round, model)
        return model
