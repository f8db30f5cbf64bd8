"""Differential privacy."""

from typing import Literal, Self

from pydantic import model_validator

from fedflower.config.keys.declaration import Keys, key, when

_PRIVATE = when("dp-level", "image", "client")


class PrivacyKeys(Keys):
    owner = "privacy"

    dp_level: Literal["none", "image", "client"] = key("none", "The unit that differential privacy protects")
    dp_epsilon: float = key(
        8.0, "The run's budget; smaller is more private",
        read=_PRIVATE, ge=0.01, le=1000, changes_on_resume=True, changes_step_cost=False,
    )  # fmt: skip
    dp_delta: float = key(
        1e-5, "Chance that the bound fails; keep it well below one over the number of units",
        read=_PRIVATE, ge=1e-15, le=0.1, changes_step_cost=False,
    )  # fmt: skip
    dp_clip: float = key(
        1.0, "Limit on the norm of an image's gradient, or of a client's update",
        read=_PRIVATE, gt=0, le=1e6, changes_step_cost=False,
    )  # fmt: skip

    @model_validator(mode="after")
    def _a_budget_has_a_level(self) -> Self:
        # Elsewhere an unread key is only noted, but this one would let a run pass for private.
        if self.dp_level == "none" and self.dp_epsilon != type(self).model_fields["dp_epsilon"].default:
            raise ValueError("dp-epsilon protects nothing while dp-level is none. Set dp-level to image or client.")
        return self
