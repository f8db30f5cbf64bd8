"""The training loop for a cohort: several clients that take their steps together, as one batch.

Each client sees the batches, draws and learning rates that it would see alone. Clients with more steps come first, so
those that still train are always the first rows. A short batch is filled up with blank images that count for nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedflower.config import Config
from fedflower.models.stacked import StackedNetwork
from fedflower.training.client_data import Batch
from fedflower.training.cohort_optimizer import CohortOptimizer
from fedflower.training.schedules import learning_rate
from fedflower.training.trainer import Fit, Trainer

_BLANK = -100  # the label that cross_entropy ignores


def steps_of(config: Config, images: int) -> int:
    """The steps in one round of a client with so many images."""
    return (config.local_steps or config.local_epochs * -(-images // config.batch_size)) if images else 0


@dataclass(frozen=True)
class CohortBatch:
    """A batch with a row for each client that still trains."""

    images: Tensor
    labels: Tensor
    sizes: Tensor


CohortGradients = Callable[["CohortTrainer", CohortBatch], tuple[Tensor, Tensor]]


class CohortTrainer:
    """`trainers` must be in falling order of their steps. `weights` has a row for each, and is trained in place."""

    def __init__(self, network: StackedNetwork, trainers: Sequence[Trainer], weights: Tensor) -> None:
        self.network, self.trainers, self.weights = network, trainers, weights
        self.config = trainers[0].config
        self._received: Tensor | None = None
        is_balanced = self.config.loss == "balanced"
        self._offsets = torch.stack([trainer.log_counts for trainer in trainers]).unsqueeze(1) if is_balanced else None

    @property
    def received(self) -> Tensor:
        """The weights at the first time that this is asked for, which must be in the first step."""
        if self._received is None:
            self._received = self.weights.clone()
        return self._received

    def gradients(self, batch: CohortBatch, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each active client's loss, and its gradient at its own weights or at its row of `weights`."""
        active = len(batch.sizes)
        leaf = (self.weights[:active] if weights is None else weights).detach().requires_grad_()
        logits = self.network(leaf, batch.images)
        if self._offsets is not None:
            logits = logits + self._offsets[:active]
        each = functional.cross_entropy(logits.flatten(0, 1), batch.labels.flatten(), reduction="none")
        losses = each.view(active, -1).sum(1) / batch.sizes
        return losses.detach(), torch.autograd.grad(losses.sum(), leaf)[0]

    def fit(self, gradients: CohortGradients, moments: dict[str, Tensor], correction: Tensor | None) -> list[Fit]:
        """`moments` and `correction` have a row per client, as `Trainer.fit` has them for one."""
        sizes, rates = self._plan()
        # A codec can leave numbers in the gaps between parameters. They are no weights, so they sit the round out.
        gaps = self.network.gaps
        in_the_gaps = self.weights.index_select(1, gaps)
        for rows in (self.weights, *([] if correction is None else [correction])):
            rows.index_fill_(1, gaps, 0)
        optimizer = CohortOptimizer(self.config, self.weights, moments, correction)
        streams = [_endless_batches(trainer) for trainer in self.trainers]
        device_sizes, device_rates = (torch.from_numpy(table).to(self.weights) for table in (sizes, rates))
        losses = torch.zeros_like(device_sizes)

        self.network.network.module.train()
        for step, active in enumerate(np.count_nonzero(sizes, axis=1).tolist()):
            images, labels = _stacked([next(stream) for stream in streams[:active]])
            step_losses, step_gradients = gradients(self, CohortBatch(images, labels, device_sizes[step, :active]))
            optimizer.step(step_gradients, device_rates[step, :active, None])
            losses[step, :active] = step_losses
            del step_gradients
        self.weights.index_copy_(1, gaps, in_the_gaps)
        return [
            Fit(float(own @ seen) / max(seen.sum(), 1), int(seen.sum()), sum(own_rates.tolist()), float(own[0]))
            for own, seen, own_rates in zip(losses.cpu().numpy().T, sizes.T, rates.T, strict=True)
        ]

    def _plan(self) -> tuple[np.ndarray, np.ndarray]:
        """Every batch's size and learning rate, by step and client. Both are 0 once a client has finished."""
        config, server_round = self.config, self.trainers[0].server_round
        steps = [steps_of(config, len(trainer.data)) for trainer in self.trainers]
        assert steps == sorted(steps, reverse=True) and steps[0]
        sizes, rates = np.zeros((steps[0], len(steps)), dtype=np.int64), np.zeros((steps[0], len(steps)))
        for column, (trainer, own) in enumerate(zip(self.trainers, steps, strict=True)):
            epoch = np.minimum(np.arange(len(trainer.data), 0, -config.batch_size), config.batch_size)
            sizes[:own, column] = np.resize(epoch, own)
            rates[:own, column] = [learning_rate(config, server_round, step, own) for step in range(own)]
        return sizes, rates


def _endless_batches(trainer: Trainer) -> Iterator[Batch]:
    rng = trainer.generator("train")
    return (batch for _ in count() for batch in trainer.batches(rng))


def _stacked(batches: Sequence[Batch]) -> Batch:
    images, labels = map(list, zip(*batches, strict=True))
    if len(set(map(len, labels))) == 1:
        return torch.stack(images), torch.stack(labels)
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(images, batch_first=True), pad(labels, batch_first=True, padding_value=_BLANK)
