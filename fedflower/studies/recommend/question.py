"""What `recommend` is asked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from fedflower.base.errors import InputError
from fedflower.config import DEVICE_DATA, KEYS, Config, Scalar

Settings = Mapping[str, Scalar]

# For what the user leaves open. Balanced accuracy is the same as accuracy where the classes are balanced.
_DEFAULTS: Settings = {
    "validation-share": 0.15, "select-by": "capped-balanced-accuracy", "batch-size": 20, "fraction-train": 1.0,
    "local-epochs": 1,
}  # fmt: skip
_ABOUT_THE_SITES = ("data", "split", "model", "selection", "execution", "clock")
_ALSO_ABOUT_THE_SITES = ("seed", "num-clients", "devices", "loss", "join-timeout", "client-timeout", "blind-server")


@dataclass(frozen=True)
class Question:
    given: Settings
    """The search leaves these keys as they are."""
    hours: float | None = None
    passes: float | None = None
    seeds: int = 3
    trials: int = 18
    superlink: str | None = None

    @classmethod
    def of(cls, given: Settings, **limits: Any) -> Self:
        """Refuses what has no answer, before anything is loaded."""
        question = cls(dict(given) | ({"dataset": DEVICE_DATA} if limits.get("superlink") else {}), **limits)
        for name, value in (("--hours", question.hours), ("--passes", question.passes)):
            if value is not None and not 0 < value < 1e6:
                raise InputError(f"{name} {value:g} must be a number above 0.")
        config = question.config()
        if question.superlink and given.get("dataset", DEVICE_DATA) != DEVICE_DATA:
            raise InputError("With --superlink, each device reads its own folder. Leave out dataset.")
        if config.dataset == DEVICE_DATA and not question.superlink:
            raise InputError(f"dataset = {DEVICE_DATA} needs real devices. Add --superlink NAME, or name a data set.")
        if question.superlink and config.dp_level != "none":
            raise InputError(
                "No noise protects what the devices tell of their scores and classes, so this cannot run privately on "
                "a fleet. Leave out dp-level here, and set it when you train the plan."
            )
        if question.superlink and config.dropout_rate:
            raise InputError("dropout-rate simulates devices that fail, and these are real. Leave it out.")
        if not config.validation_share:
            raise InputError("This command chooses on validation images, so validation-share must be above 0.")
        if config.traits.is_baseline:
            raise InputError(f"strategy = {config.strategy} is only a baseline here. Leave that key out.")
        if config.left_out_clients:
            raise InputError("This command leaves out each site in turn by itself. Leave out left-out-clients.")
        return question

    def config(self, fixed: Settings | None = None) -> Config:
        return Config.parse({**_DEFAULTS, **(fixed or {}), **self.given})

    def sites_only(self) -> "Question":
        """The question without the keys that say how to train."""
        kept = {k: v for k, v in self.given.items() if KEYS[k].owner in _ABOUT_THE_SITES or k in _ALSO_ABOUT_THE_SITES}
        return Question(kept, self.hours, self.passes, self.seeds, self.trials, self.superlink)

    @property
    def is_balanced(self) -> bool:
        """Whether the scores are balanced accuracies, and not plain ones."""
        return self.given.get("select-by") != "accuracy"

    @property
    def confirming_seeds(self) -> list[int]:
        """Others than the search's, whose luck chose the finalists."""
        seed = self.config().seed
        return [(seed + offset) % 2**32 for offset in range(1, self.seeds + 1)]

    def free(self, changes: Settings) -> dict[str, Scalar]:
        """Those of the changes that the user has left to the search."""
        return {key: value for key, value in changes.items() if key not in self.given}
