"""The config of one run."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import ConfigDict, ValidationError, model_validator

from fedflower.base.errors import InputError
from fedflower.base.plugins import is_plugin
from fedflower.config.automatic import automatic_values
from fedflower.config.catalogue import KEYS, canonical_key, kebab, keys_where
from fedflower.config.hints import setting_for
from fedflower.config.keys import AllKeys
from fedflower.config.keys.data import DEVICE_DATA
from fedflower.config.keys.declaration import AUTO
from fedflower.config.options import folded
from fedflower.config.values import Scalar, explain, not_one_of, parse_ranges, plain, tidy

if TYPE_CHECKING:
    from fedflower.strategies import Traits

_PARTS = keys_where(lambda key: key.plugin == "class" and key.names)
RIDGE = "ridge"
STEP_KEYS = keys_where(lambda key: key.owner in ("training", "optimizer") and key.name not in ("loss", "train-only"))
_AUTOMATIC = keys_where(lambda key: key.is_automatic)


class Config(AllKeys):
    """Everything that decides a run. Build one with `Config.parse`, which gives readable errors.

    The attribute of a key that is left at `auto` holds the value that the other keys suggest, while `to_dict` says
    `auto`, so that a changed copy chooses anew. A run's own config is settled, and has the values that it uses.
    """

    model_config = ConfigDict(alias_generator=kebab, extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate keys as people type them: any letter case, `_` for `-`, `1` for `1.0` and the reverse."""
        return cls._checked({}, values)

    def replace(self, **changes: Scalar) -> Self:
        return self._checked(self.to_dict(), changes)

    def to_dict(self) -> dict[str, Scalar]:
        return self.model_dump(by_alias=True) | dict.fromkeys(filter(self.is_auto, _AUTOMATIC), AUTO)

    def is_auto(self, key: str) -> bool:
        return KEYS[key].is_automatic and key.replace("-", "_") not in self.model_fields_set

    def pinned(self) -> Self:
        """The config with its present value for each `auto` that the run reads."""
        values, unread = self.model_dump(by_alias=True), self.unread_keys()
        return self._checked(self.to_dict() | {key: values[key] for key in _AUTOMATIC if key not in unread}, {})

    def changes(self) -> dict[str, Scalar]:
        """The keys that differ from their defaults."""
        return {key: value for key, value in self.to_dict().items() if value != KEYS[key].default}

    def __repr_args__(self) -> Iterable[tuple[str, Scalar]]:
        return ((key.replace("-", "_"), value) for key, value in self.changes().items() if key != "topology-data")

    @property
    def traits(self) -> "Traits":
        """What the strategy declares of itself. For a strategy of the user's, this imports their code."""
        from fedflower.strategies import strategy_class

        return strategy_class(self.strategy).traits()

    def unread_keys(self, traits: "Traits | None" = None) -> list[str]:
        """The keys that have no effect on this run. A stored run brings its own `traits`."""
        traits = traits or self.traits
        unread = {name for name, key in KEYS.items() if not (key.read.holds(self, traits) or traits.reads(key))}
        return [name for name in KEYS if name in unread or (self.is_ridge and name in STEP_KEYS)]

    def deciding_settings(self, traits: "Traits | None" = None) -> dict[str, Scalar]:
        """The settings that decide the result. Two configs that share them are the same run."""
        from fedflower.strategies import sample_size

        traits = traits or self.traits
        unread = set(self.unread_keys(traits))
        values = self.model_dump(by_alias=True)
        values = {key: value for key, value in values.items() if KEYS[key].role.changes_result and key not in unread}
        if traits.samples_clients:
            del values["fraction-train"]
            clients = max(self.num_clients, self.clients_per_round)  # `auto` may not have counted them yet
            values["clients-per-round"] = sample_size(clients, self.fraction_train, self.clients_per_round)
        return values

    @property
    def is_ridge(self) -> bool:
        return self.strategy == RIDGE

    @property
    def fits_ridge(self) -> bool:
        return self.is_ridge or self.head_start == RIDGE

    @property
    def kept_rounds(self) -> list[int]:
        return parse_ranges("keep-rounds", self.keep_rounds)

    @property
    def kept_clients(self) -> list[int]:
        return [client for client in parse_ranges("keep-clients", self.keep_clients) if client < self.num_clients]

    @property
    def left_out(self) -> list[int]:
        return parse_ranges("left-out-clients", self.left_out_clients)

    def fault_of(self, client: int) -> str:
        """The fault that a client simulates. Empty for an honest one."""
        return self.fault if client in parse_ranges("faulty-clients", self.faulty_clients) else ""

    def evaluates(self, server_round: int) -> bool:
        is_late = 0 <= self.num_server_rounds - server_round < max(1, self.eval_last)
        return is_late or (self.eval_every > 0 and server_round % self.eval_every == 0)

    @classmethod
    def _checked(cls, tidied: Mapping[str, Any], typed: Mapping[str, Any]) -> Self:
        settings = folded({canonical_key(key): plain(value) for key, value in typed.items()}, tidied)
        changes = {key: tidy(key, value) for key, value in settings.items()}
        try:
            return cls.model_validate({**tidied, **changes})
        except ValidationError as error:
            raise InputError("\n".join(explain(problem) for problem in error.errors())) from None

    @model_validator(mode="before")
    @classmethod
    def _auto_is_unset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if not (key in _AUTOMATIC and value == AUTO)}

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        vars(self).update({name: value for name, value in automatic_values(self).items() if self.is_auto(kebab(name))})
        for name in _PARTS:
            value = getattr(self, name.replace("-", "_"))
            if value != KEYS[name].default and ":" not in value and value not in KEYS[name].choices:
                raise ValueError(not_one_of(name, value))
        if setting := setting_for("local-rule", self.local_rule):
            raise ValueError(f"{self.local_rule} is no local rule. For that, set {setting}.")
        if self.has_own_partition and not (self.partition.lower().endswith(".json") or is_plugin(self.partition)):
            raise ValueError(not_one_of("partition", self.partition))
        if self.feature_skew and self.dataset == DEVICE_DATA:
            raise ValueError("feature-skew changes the images that the server deals, and devices keep their own.")
        if self.feature_skew and self.substitution:
            raise ValueError("A twin run's further image would lack its client's look. Set feature-skew = 0.")
        is_counted = not self.is_auto("num-clients")
        if is_counted and self.clients_per_round > self.num_clients:
            raise ValueError(
                f"clients-per-round = {self.clients_per_round} exceeds num-clients = {self.num_clients}. Lower it."
            )
        if outside := [number for number in self.kept_rounds if not 1 <= number <= self.num_server_rounds]:
            raise ValueError(f"keep-rounds names round {outside[0]}. Choose from 1 to {self.num_server_rounds}.")
        parse_ranges("keep-clients", self.keep_clients)
        for name, text in {"faulty-clients": self.faulty_clients, "left-out-clients": self.left_out_clients}.items():
            if (last := max(parse_ranges(name, text), default=0)) >= self.num_clients and is_counted:
                raise ValueError(f"{name} names client {last}. Choose from 0 to {self.num_clients - 1}.")
        if is_counted and len(self.left_out) == self.num_clients:
            raise ValueError("left-out-clients names every client, so none would train.")
        if self.left_out and self.dp_level != "none":
            raise ValueError("left-out-clients does not work in a private run. Set dp-level = none.")
        if self.momentum and self.optimizer != "sgd":
            raise ValueError("momentum belongs to optimizer = sgd. Set momentum = 0 for adamw.")
        return self
