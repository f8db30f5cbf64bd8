"""DP-SGD, from "Deep Learning with Differential Privacy" (Abadi et al.).

    gradient = (sum over a Poisson batch of clip(gradient of one image) + N(0, (noise * clip)^2)) / expected batch size

The sampling rate, the steps and the divisor follow a noised count of the images, since the exact one would show in the
update. The rule never sees an image. Its hooks get empty batches, and `private_gradients` draws the real one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap
from torch.nn import functional

from fedflower.base.errors import InputError
from fedflower.base.seeds import secret_generator
from fedflower.models.network import Segment
from fedflower.models.outputs import all_outputs
from fedflower.privacy.accounting import Release
from fedflower.training.client_data import Batch, ClientData
from fedflower.training.features import FeatureData
from fedflower.training.trainer import Trainer

_GRADIENT_BYTES = 128 * 2**20
_PIXELS_AT_ONCE = 256 * 32 * 32


class _SealedData:
    """What a rule finds in place of the client's images."""

    def __init__(self, images: int) -> None:
        self._images = images

    def __len__(self) -> int:
        return self._images

    def __getattr__(self, name: str) -> Any:
        raise InputError("the local rule reads the images outside the private step, which dp-level = image forbids")


class PrivateTrainer(Trainer):
    def __init__(self, *arguments: Any, noise_multiplier: float, count: int = 0) -> None:
        """Without a `count` it takes the exact one, as a run does that began so."""
        super().__init__(*arguments)
        if noise_multiplier <= 0:
            raise InputError("the server has asked for private training without noise")
        self._data: ClientData = self.data
        self.data = _SealedData(count or len(self._data))  # type: ignore[assignment]
        self._turn = Release.of_images(self.config, len(self.data), noise_multiplier)
        self._steps_left, self._rng = self._turn.steps, secret_generator()
        torch.manual_seed(int(self._rng.integers(2**63)))  # for dropout

    def batches(self, rng: np.random.Generator, among: np.ndarray | None = None) -> Iterator[Batch]:
        size = self.network.architecture.input_size
        for _ in range(self._steps_per_epoch()):
            yield self.network.flat.new_zeros(0, 3, size, size), self._data.labels[:0]

    def private_gradients(self, segments: Sequence[Segment]) -> tuple[Tensor, list[Tensor]]:
        """One step's. The loss is withheld, so it is 0."""
        if self._steps_left == 0:
            raise InputError("the local rule takes more private steps than the budget has paid for")
        self._steps_left -= 1
        turn, flat = self._turn, self.network.flat
        expected = turn.sampling_rate * len(self.data)
        self.images_seen = round((turn.steps - self._steps_left) * expected)
        sums = self.clipped_sum(self.draw_batch(), segments)
        for total in sums:
            noise = torch.from_numpy(self._rng.standard_normal(len(total), np.float32)).to(flat)
            total.add_(noise, alpha=turn.noise_multiplier * self.config.dp_clip).div_(expected)
        return flat.new_zeros(()), sums

    def draw_batch(self) -> np.ndarray:
        """Each image's position, with the sampling rate as its chance."""
        return np.flatnonzero(self._rng.random(len(self._data)) < self._turn.sampling_rate)

    def clipped_sum(self, positions: np.ndarray, segments: Sequence[Segment]) -> list[Tensor]:
        network = self.network
        head = network.linear_head if isinstance(self._data, FeatureData) else None
        weights = {segment.name: network.tensors[segment.name].detach() for segment in segments}

        def loss(weights: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
            if head and image.ndim == 1:
                logits = head.logits(image[None], weights)
            else:
                logits = all_outputs(functional_call(network.module, weights, (image[None],)))[0]
            return functional.cross_entropy(logits, label[None])

        per_image = vmap(grad(loss), in_dims=(None, 0, 0), randomness="different")
        sums = [network.flat.new_zeros(weights[segment.name].numel()) for segment in segments]
        fitting = _GRADIENT_BYTES // sum(total.nbytes for total in sums)
        at_once = max(1, fitting if head else min(fitting, _PIXELS_AT_ONCE // network.architecture.input_size**2))
        for images, labels in self._data.epoch(at_once, self._rng, positions):
            with torch.no_grad():
                gradients = [gradient.flatten(1) if gradient.ndim > 1 else gradient[:, None]
                             for gradient in per_image(weights, images.contiguous(), labels).values()]  # fmt: skip
            norms = torch.stack([torch.linalg.vector_norm(gradient, dim=1) for gradient in gradients]).norm(dim=0)
            # An image whose gradient overflows adds nothing, since a NaN would give it away.
            if not bool((is_finite := norms.isfinite()).all()):
                gradients, norms = [gradient[is_finite] for gradient in gradients], norms[is_finite]
            factors = (self.config.dp_clip / (norms + 1e-6)).clamp(max=1)
            for total, gradient in zip(sums, gradients, strict=True):
                total.addmv_(gradient.T, factors)
        return sums

    def _steps_per_epoch(self) -> int:
        return round(1 / self._turn.sampling_rate) if len(self.data) else 0
