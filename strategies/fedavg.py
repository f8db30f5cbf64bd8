"""FedAvg: sample clients, let each train from the global model, average what they return."""

import inspect
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, ClassVar, Literal, Self

from fedflower.base.errors import InputError

from .arrays import Model
from .base import RoundStrategy
from .exchange import Update
from .fleet import SAMPLING, Fleet
from .server_optimizers import SERVER_OPTIMIZERS
from .traits import Setup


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
    constructor_keys: ClassVar[tuple[str, ...]] = ("fraction-train", "clients-per-round")

    def __init__(self, fleet: Fleet | int, fraction_train: float = 1.0, clients_per_round: int = 0) -> None:
        super().__init__(fleet)
        self.sample_size = sample_size(self.fleet.num_clients, fraction_train, clients_per_round)

    @classmethod
    def from_config(cls, config: Any, setup: Setup) -> Self:
        """Passes the settings to the constructor by name, as far as it takes them."""
        parameters = inspect.signature(cls).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        settings = {name: getattr(config, name) for name in (key.replace("-", "_") for key in cls.constructor_keys)}
        strategy = cls(setup.fleet, **{name: v for name, v in settings.items() if takes_any or name in parameters})
        # What the constructor has not passed on comes from the config, unless it has made a choice of its own.
        unchosen = inspect.signature(FedAvg).parameters
        if strategy.sample_size == config.num_clients:
            strategy.sample_size = sample_size(config.num_clients, config.fraction_train, config.clients_per_round)
        for name in settings.keys() & vars(strategy).keys() & unchosen.keys():
            if getattr(strategy, name) == unchosen[name].default:
                setattr(strategy, name, settings[name])
            elif getattr(strategy, name) != settings[name] and name.replace("_", "-") in config.changes():
                raise InputError(f"{cls.label} sets {name} itself. Leave that key out.")
        return strategy

    def select(self, server_round: int) -> list[int]:
        rng = self.fleet.generator(SAMPLING, server_round)
        return sorted(rng.choice(self.fleet.num_clients, self.sample_size, replace=False).tolist())


class FedAvg(SamplingStrategy):
    """w = sum_i p_i w_i over the clients that answered, with p_i uniform or in proportion to their examples.

    From "Communication-Efficient Learning of Deep Networks from Decentralized Data" (McMahan et al.).
    """

    name = "fedavg"
    exact_on_fast_path = True
    constructor_keys = ("fraction-train", "clients-per-round", "weighting")
    config_keys: ClassVar[tuple[str, ...] | None] = (*constructor_keys, "server-optimizer", "server-learning-rate")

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

    @classmethod
    def usual_name(cls, settings: Mapping[str, Any]) -> tuple[str, tuple[str, ...]]:
        optimizer = SERVER_OPTIMIZERS.get(settings.get("server-optimizer", ""))
        if cls is FedAvg and optimizer and optimizer.label:
            return optimizer.label, ("server-optimizer",)
        return super().usual_name(settings)

    def reply_weight(self, update: Update) -> float:
        # A client without examples only returns the global model, which would damp the others' step.
        return update.examples if self.weighting == "examples" else float(update.examples > 0)

    def combine(self, server_round: int, updates: Iterator[Update]) -> Model | None:
        model = self.aggregate_models((update.client, update.model, self.reply_weight(update)) for update in updates)
        self.training.check_quorum()
        if model is not None:
            self.store_single(server_round, model := self.next_model(model))
        return model
