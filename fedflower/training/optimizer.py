"""Clipping and PyTorch's fused SGD and AdamW kernels, over slices of a flat vector."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fedflower.config import Config
from fedflower.models.network import Segment

MOMENTUM, FIRST, SECOND, STEPS = (f"optimizer.{name}" for name in ("momentum", "first", "second", "steps"))
BETAS, EPSILON = (0.9, 0.999), 1e-8


def fresh_moments(config: Config, flat: Tensor) -> dict[str, Tensor]:
    """All that the optimizer remembers, at its start."""
    if config.optimizer == "adamw":
        return {FIRST: torch.zeros_like(flat), SECOND: torch.zeros_like(flat), STEPS: torch.zeros(1, dtype=torch.int64)}
    return {MOMENTUM: torch.zeros_like(flat)} if config.momentum else {}


def global_norm(gradients: Sequence[Tensor]) -> float | Tensor:
    """A float on a CPU. On a GPU a tensor, since reading it would stall the queue."""
    if gradients[0].is_cpu:
        return math.sqrt(sum(float(torch.dot(gradient, gradient)) for gradient in gradients))
    return torch.nn.utils.get_total_norm(gradients)


class Optimizer:
    """Updates `segments` of `flat`, and `moments`, in place."""

    def __init__(
        self,
        config: Config,
        flat: Tensor,
        segments: Sequence[Segment],
        moments: dict[str, Tensor],
        correction: Tensor | None = None,
    ) -> None:
        self._correction = None if correction is None else [correction[segment.span] for segment in segments]
        self.config = config
        self.moments = moments
        self._weights = [flat[segment.span] for segment in segments]
        self._slices = {
            name: [moment[segment.span] for segment in segments] for name, moment in moments.items() if name != STEPS
        }
        if STEPS in moments:
            taken = moments[STEPS].to(flat.device, torch.float32).reshape(())
            self._slices[STEPS] = [taken.clone() for _ in segments]

    def step(self, gradients: list[Tensor], rate: float) -> None:
        config = self.config
        if config.clip_norm:
            factor = config.clip_norm / (global_norm(gradients) + 1e-6)
            if isinstance(factor, Tensor):
                torch._foreach_mul_(gradients, factor.clamp(max=1))
            elif factor < 1:
                torch._foreach_mul_(gradients, factor)
        if self._correction:
            torch._foreach_add_(gradients, self._correction)
        if config.optimizer == "sgd":
            # Backwards: the norm has left the last layers in the cache, and the next step begins with the first.
            sgd(
                self._weights[::-1],
                gradients[::-1],
                list(self._slices.get(MOMENTUM, [None] * len(gradients)))[::-1],
                fused=True,
                weight_decay=config.weight_decay,
                momentum=config.momentum,
                lr=rate,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )
            return
        adamw(
            self._weights,
            gradients,
            self._slices[FIRST],
            self._slices[SECOND],
            [],
            self._slices[STEPS],
            fused=True,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=rate,
            weight_decay=config.weight_decay,
            eps=EPSILON,
            maximize=False,
        )
        self.moments[STEPS] += 1
