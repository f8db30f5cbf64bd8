"""FedAvg: sample clients, let each train from the global model, average what they return."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from .arrays import Model
from .fleet import Fleet
from .result import Update
from .sampling import SamplingStrategy
from .server_optimizers import SERVER_OPTIMIZERS


class FedAvg(SamplingStrategy):
    """w = sum_i p_i w_i over the clients that answered, with p_i uniform or in proportion to their examples.

    From "Communication-Efficient Learning of Deep Networks from Decentralized Data" (McMahan et al.).
    """

    name = "fedavg"
    exact_on_fast_path = True
    config_keys: ClassVar[tuple[str, ...] | None] = (
        "fraction-train", "clients-per-round", "weighting", "server-optimizer", "server-learning-rate",
    )  # fmt: skip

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
        self.weighting = self.config.weighting if self.config and weighting == "uniform" else weighting

    @classmethod
    def usual_name(cls, settings: Mapping[str, Any]) -> tuple[str, tuple[str, ...]]:
        optimizer = SERVER_OPTIMIZERS.get(settings.get("server-optimizer", ""))
        if cls.name == FedAvg.name and optimizer and optimizer.label:
            return optimizer.label, ("server-optimizer",)
        return super().usual_name(settings)

    def reply_weight(self, update: Update) -> float:
        # A client without examples only returns the global model, which would damp the others' step.
        return update.examples if self.weighting == "examples" else float(update.examples > 0)

    def next_model(self, aggregate: Model) -> Model:
        """The aggregate, after the run's server optimizer has had its say."""
        return self.loop.step_towards(aggregate)

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        aggregate = self.loop.aggregate((each.client, each.model, self.reply_weight(each)) for each in updates)
        return None if aggregate is None else self.next_model(aggregate)
