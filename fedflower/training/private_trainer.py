"""DP-SGD, from "Deep Learning with Differential Privacy" (Abadi et al.).

    gradient = (sum over a Poisson batch of clip(gradient of one image) + N(0, (noise * clip)^2)) / expected batch size

The sampling rate, the steps and the divisor follow a noised count of the images, since the exact one would show in the
update. The rule never sees an image. Its hooks get empty batches, and `private_gradients` draws the real one.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedflower.base.errors import InputError
from fedflower.base.seeds import secret_generator
from fedflower.config import Config
from fedflower.models.network import Segment
from fedflower.privacy.accounting import Release
from fedflower.training.client_data import Batch, ClientData
from fedflower.training.clipping import Clipper
from fedflower.training.device import seed_draws
from fedflower.training.features import FeatureData
from fedflower.training.trainer import Trainer

_PIXELS_ON_A_CPU, _PIXELS_ON_A_GPU = 256 * 32**2, 64 * 224**2


def gradient_bytes(on_a_gpu: bool) -> int:
    """The most that one pass spends on gradients of single images."""
    return (512 if on_a_gpu else 128) * 2**20


def images_at_once(config: Config, input_size: int, on_a_gpu: bool) -> int:
    """Most batches fit in one pass, though their size varies."""
    usual = config.batch_size + 3 * math.isqrt(config.batch_size)
    return max(1, min(usual, (_PIXELS_ON_A_GPU if on_a_gpu else _PIXELS_ON_A_CPU) // input_size**2))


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
        self._clippers: dict[tuple[str, ...], Clipper] = {}
        seed_draws(self.network.device, self._rng)  # for dropout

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
        sums = [flat.new_zeros(segment.shape.numel()) for segment in segments]
        # No image reaches a dormant weight, so it needs no noise.
        live = [at for at, segment in enumerate(segments) if not self.network.is_dormant(segment)]
        totals = [sums[at] for at in live]
        self._add_clipped(self.draw_batch(), [segments[at] for at in live], totals)
        noise = self._secret_noise(sum(map(len, totals))).split([len(total) for total in totals])
        torch._foreach_add_(totals, noise, alpha=turn.noise_multiplier * self.config.dp_clip)
        torch._foreach_div_(sums, expected)
        return flat.new_zeros(()), sums

    def draw_batch(self) -> np.ndarray:
        """Each image's position, with the sampling rate as its chance."""
        return np.flatnonzero(self._rng.random(len(self._data)) < self._turn.sampling_rate)

    def _add_clipped(self, positions: np.ndarray, segments: Sequence[Segment], sums: Sequence[Tensor]) -> None:
        network, size, on_a_gpu = self.network, self.network.architecture.input_size, not self.network.flat.is_cpu
        head = network.linear_head if isinstance(self._data, FeatureData) else None
        if (names := tuple(segment.name for segment in segments)) not in self._clippers:
            blank = network.flat.new_zeros((1, head.width) if head else (1, size, size, 3)).movedim(-1, 1)
            self._clippers[names] = Clipper(network, segments, blank, self.config.dp_clip)
        clipper = self._clippers[names]
        fitting = max(1, gradient_bytes(on_a_gpu) // max(1, clipper.bytes_per_image))
        at_once = fitting if head else min(fitting, images_at_once(self.config, size, on_a_gpu))
        for images, labels in self._data.epoch(at_once, self._rng, positions):
            clipper.add(images, labels, sums)

    def _secret_noise(self, count: int) -> Tensor:
        flat = self.network.flat
        if flat.is_cpu:  # torch's generator here has only 32 bits of seed
            return torch.from_numpy(self._rng.standard_normal(count, np.float32)).to(flat)
        # Anew for each step, whatever a rule or a model has seeded. In float32, a GPU's tails end at 6.7 deviations.
        seed_draws(flat.device, self._rng)
        return torch.randn(count, dtype=torch.float64, device=flat.device).to(flat)

    def _steps_per_epoch(self) -> int:
        return round(1 / self._turn.sampling_rate) if len(self.data) else 0
