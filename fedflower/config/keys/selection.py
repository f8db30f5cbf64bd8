"""Choosing a model without the test images."""

from typing import Literal, Self

from pydantic import model_validator

from fedflower.config.keys.declaration import MAX_ROUNDS, Keys, When, key

_VALIDATES = When("`validation-share` is above 0", lambda config, _: config.validation_share > 0)


class SelectionKeys(Keys):
    owner = "selection"

    validation_share: float = key(
        0.0, "Share of the clients' images that is held out to choose the best model; 0 is off",
        ge=0, le=0.5, changes_step_cost=False,
    )  # fmt: skip
    select_by: Literal["auto", "accuracy", "balanced-accuracy", "capped-balanced-accuracy", "loss"] = key(
        "auto", "The validation score that decides; `auto` balances imbalanced classes, with a cap for tiny ones",
        read=_VALIDATES, changes_step_cost=False,
    )  # fmt: skip
    patience: int = key(
        0, "Evaluations without a gain after which the run ends; 0 is off",
        read=_VALIDATES, ge=0, le=MAX_ROUNDS, changes_on_resume=True, changes_step_cost=False,
    )  # fmt: skip

    @model_validator(mode="after")
    def _patience_has_a_score_to_watch(self) -> Self:
        if self.patience and not self.validation_share:
            raise ValueError("patience watches the validation score. Set validation-share too, for example to 0.1.")
        return self
