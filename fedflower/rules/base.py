"""The plain rule, whose hooks the others override."""

from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedflower.config import Config
from fedflower.models.network import Network, Segment
from fedflower.training.cohort import CohortBatch, CohortTrainer
from fedflower.training.private_trainer import PrivateTrainer
from fedflower.training.trainer import Trainer


class LocalRule:
    """How a client trains. One instance serves one client for one round, with the received model already loaded.

    `state` maps names to tensors, and lasts from one of the client's rounds to its next.
    """

    personalises: ClassVar[bool] = False
    private: ClassVar[bool] = True
    """It reads the images only through this class's `gradients`, as `dp-level = image` needs. Never inherited."""
    trains_cohorts: ClassVar[bool] = True
    """`cohort_gradients` does all that the rule does, for several clients at once. Never inherited."""
    exact_on_fast_path: ClassVar[Any] = True
    """Whether weights that never get a data gradient stay a multiple of their first value. See TapConv."""
    is_built_in: ClassVar[bool] = True
    """It needs only the first derivatives of the model's parameters, which allows a shorter way to them."""
    options: Any = ""
    """Its `Options`, or else the text of `rule-options`. A rule that belongs to a strategy has the strategy's."""

    def __init_subclass__(cls, is_for_run: bool = False) -> None:
        if not is_for_run:
            cls.trains_cohorts = "cohort_gradients" in vars(cls)
            cls.private = vars(cls).get("private", False)
            cls.is_built_in = cls.__module__.startswith("fedflower.")

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.config, self.network, self.state = trainer.config, trainer.network, trainer.state
        self.segments = self.trained_segments()

    @classmethod
    def check(cls, config: Config, network: Network) -> None:
        """Raise InputError, before any training, where the rule cannot work."""

    @classmethod
    def stored_models(cls, config: Config) -> float:
        """How many models' worth a client keeps in `state`, for `fedflower plan`."""
        return 0

    @classmethod
    def opening_notes(cls, config: Config, network: Network) -> list[str]:
        """Sentences for the run's log, before the first round."""
        return []

    def trained_segments(self) -> list[Segment]:
        return self.trainer.trainable()

    def private_tensors(self) -> list[str]:
        """Names of the parameters and buffers that never leave the client."""
        if self.config.batchnorm_statistics != "local":
            return []
        return self._in_batchnorm([segment.name for segment in self.network.statistics] + list(self.network.counters))

    def prepare(self) -> None:
        """This runs before training, and may change the weights."""

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.trainer.cross_entropy(self.network(images), labels)

    def gradients(self, images: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The loss, and a flat gradient for each of `segments`. Clipping and weight decay come afterwards."""
        if isinstance(self.trainer, PrivateTrainer):
            return self.trainer.private_gradients(self.segments)
        with nullcontext() if self.is_built_in else self.network.differentiable_flat():
            loss = self.loss(images, labels)
            return loss, self.trainer.differentiate(loss, self.segments)

    @staticmethod
    def cohort_gradients(cohort: CohortTrainer, batch: CohortBatch) -> tuple[Tensor, Tensor]:
        """`gradients` for a cohort: a loss and a whole flat gradient for each client that still trains."""
        return cohort.gradients(batch)

    def finish(self) -> None:
        """This runs after training. The weights that it leaves are sent back."""

    def logged_metrics(self) -> dict[str, float]:
        """This runs after `finish`. metrics.jsonl gets each metric's mean over the clients."""
        return {}

    def personalise(self) -> None:
        """Turn the received model into the client's personalised one, to be scored. `state` is not stored."""

    def pull_towards(self, anchor: Tensor, strength: float, gradients: list[Tensor]) -> list[Tensor]:
        """Add the gradient of strength/2 * |w - anchor|^2."""
        for segment, gradient in zip(self.segments, gradients, strict=True):
            gradient.add_(torch.sub(self.network.flat[segment.span], anchor[segment.span]), alpha=strength)
        return gradients

    def _in_batchnorm(self, names: list[str]) -> list[str]:
        modules = self.network.batchnorm_modules()
        return [name for name in names if name.rpartition(".")[0] in modules]
