"""The one training loop. Local rules change it through the hooks of `fedflower.rules.LocalRule`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.base.seeds import generator
from fedflower.config import Config
from fedflower.models.adapters import Adapters, is_adapter
from fedflower.models.architectures import Architecture
from fedflower.models.network import Network, Segment
from fedflower.training.client_data import Batch, ClientData
from fedflower.training.device import seed_draws
from fedflower.training.optimizer import Optimizer, fresh_moments
from fedflower.training.schedules import learning_rate

Gradients = Callable[[Tensor, Tensor], tuple[Tensor, list[Tensor]]]


def network_for(
    config: Config, module: nn.Module, architecture: Architecture, fast: bool, device: torch.device | str
) -> Network:
    adapters = Adapters(config.lora_rank, config.seed) if config.train_only == "lora" else None
    freeze_untrained(config, network := Network(module, architecture, fast, device, config.precision, adapters))
    return network


def freeze_untrained(config: Config, network: Network) -> None:
    for segment in network.parameters if config.train_only != "all" else ():
        if not (network.in_a_head(segment) or is_adapter(segment.name)):
            network.tensors[segment.name].requires_grad_(False)


def trains_batchnorm(config: Config, network: Network) -> bool:
    return config.train_only == "all" and config.batchnorm_statistics != "frozen" and bool(network.batchnorm_modules())


def set_training_mode(config: Config, network: Network) -> None:
    network.module.train(config.train_only == "all")
    for name in network.batchnorm_modules() if config.batchnorm_statistics == "frozen" else ():
        network.module.get_submodule(name).eval()


@dataclass(frozen=True)
class Fit:
    mean_loss: float
    images: int
    rate_sum: float = 0.0
    first_loss: float = 0.0
    """On the first batch, before any step."""


class Trainer:
    """One client in one round. `state` is what the client keeps; whatever is in it afterwards is stored."""

    def __init__(
        self,
        config: Config,
        network: Network,
        data: ClientData,
        client: int,
        server_round: int,
        state: dict[str, Tensor],
        sequential: bool = False,
    ) -> None:
        """With `sequential`, one schedule runs through all clients in their order."""
        self._place, self._turns = (client, config.num_clients) if sequential else (0, 1)
        self.config, self.network, self.data = config, network, data
        self.client, self.server_round, self.state = client, server_round, state
        # BatchNorm has no statistics for a single image.
        self._smallest_batch = 2 if trains_batchnorm(config, network) else 1
        self.images_seen = 0
        self.has_used_its_loss = False
        # For dropout, and whatever else a model or a rule draws from torch.
        seed_draws(network.device, self.generator("torch"))

    def generator(self, purpose: str) -> np.random.Generator:
        return generator(self.config.seed, purpose, self.server_round, self.client)

    def trainable(self) -> list[Segment]:
        return [segment for segment in self.network.parameters if self.network.tensors[segment.name].requires_grad]

    def batches(self, rng: np.random.Generator, among: np.ndarray | None = None) -> Iterator[Batch]:
        """One epoch."""
        for images, labels in self.data.epoch(self.config.batch_size, rng, among):
            if len(labels) >= self._smallest_batch:
                self.images_seen += len(labels)
                yield images, labels

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The run's `loss`. The balanced one is from "Long-tail learning via logit adjustment" (Menon et al.)."""
        self.has_used_its_loss = True
        if self.config.loss == "balanced":
            logits = logits + self.log_counts
        return functional.cross_entropy(logits, labels)

    @cached_property
    def log_counts(self) -> Tensor:
        counts = torch.bincount(self.data.labels, minlength=self.network.architecture.num_classes)
        return counts.to(self.network.dtype).log1p()

    def differentiate(self, loss: Tensor, segments: Sequence[Segment]) -> list[Tensor]:
        """A flat gradient per segment; zeros for those that the loss does not depend on."""
        parameters = [self.network.tensors[segment.name] for segment in segments]
        # To autograd, the flat vector is a tensor of its own, though the parameters are its memory.
        whole = [self.network.flat] * self.network.flat.requires_grad
        found = torch.autograd.grad(loss, parameters + whole, allow_unused=True)
        flat, storages = [], set()
        for segment, parameter, gradient in zip(segments, parameters, found, strict=False):
            gradient = torch.zeros_like(parameter) if gradient is None else gradient
            # Autograd can return views of one tensor, as for a ViT's class token and positions on a single image.
            storage = gradient.untyped_storage()
            flat.append(segment.flattened(gradient.clone() if storage in storages else gradient).contiguous())
            storages.add(storage)
        if whole and found[-1] is not None:
            return [gradient + found[-1][segment.span] for segment, gradient in zip(segments, flat, strict=True)]
        return flat

    def fit(
        self,
        gradients: Gradients,
        segments: Sequence[Segment],
        epochs: int,
        purpose: str,
        moments: dict[str, Tensor] | None = None,
        rate: float | None = None,
        *,
        steps: int = 0,
        correction: Tensor | None = None,
    ) -> Fit:
        """Train `segments` in place. `gradients` gives a batch's loss and a flat gradient for each of them.

        `steps` above 0 wins over `epochs`. `correction` is a flat vector, added to every gradient after clipping.
        """
        config, network = self.config, self.network
        optimizer = Optimizer(
            config, network.flat, segments, moments or fresh_moments(config, network.flat), correction
        )
        rng = self.generator(purpose)
        per_epoch = self._steps_per_epoch()
        steps = (steps or epochs * per_epoch) if per_epoch else 0
        batches = islice((batch for _ in count() for batch in self.batches(rng)), steps)

        set_training_mode(config, network)
        loss_sum, rate_sum, images_before = network.flat.new_zeros(()), 0.0, self.images_seen
        first_loss = network.flat.new_zeros(())
        for step, (inputs, labels) in enumerate(batches):
            loss, step_gradients = gradients(inputs, labels)
            scheduled = learning_rate(config, self.server_round, self._place * steps + step, self._turns * steps)
            optimizer.step(step_gradients, step_rate := scheduled if rate is None else rate)
            del step_gradients  # so that the next step's take the same memory, which is still in the cache
            loss_sum.add_(loss.detach(), alpha=len(labels))
            rate_sum += step_rate
            first_loss = first_loss if step else loss.detach()
        images = self.images_seen - images_before
        return Fit(float(loss_sum) / max(images, 1), images, rate_sum, float(first_loss))

    def _steps_per_epoch(self) -> int:
        whole, rest = divmod(len(self.data), self.config.batch_size)
        return whole + (rest >= self._smallest_batch)
