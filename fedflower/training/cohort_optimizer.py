"""What `Optimizer` does for one client, for a matrix with a row per client. No step waits for the device."""

import torch
from torch import Tensor

from fedflower.config import Config
from fedflower.training.optimizer import BETAS, EPSILON, FIRST, MOMENTUM, SECOND, STEPS


def row_norms(rows: Tensor) -> Tensor:
    """The norms form a column."""
    return torch.linalg.vecdot(rows, rows).sqrt_().unsqueeze(1)


class CohortOptimizer:
    """Updates `weights` and `moments` in place. Each of them, and `correction`, has a row per client."""

    def __init__(self, config: Config, weights: Tensor, moments: dict[str, Tensor], correction: Tensor | None) -> None:
        self.config, self._weights, self._moments, self._correction = config, weights, moments, correction

    def step(self, gradients: Tensor, rates: Tensor) -> None:
        """Moves as many of the first clients as `gradients` has rows, and overwrites it. `rates` is a column."""
        config, active = self.config, len(gradients)
        weights, moments = self._weights[:active], {name: rows[:active] for name, rows in self._moments.items()}
        if config.clip_norm:
            gradients.mul_((config.clip_norm / (row_norms(gradients) + 1e-6)).clamp_(max=1))
        if self._correction is not None:
            gradients.add_(self._correction[:active])
        if config.optimizer == "adamw":
            weights.mul_(1 - rates * config.weight_decay)
            direction = _adam_direction(gradients, moments)
        else:
            direction = gradients.add_(weights, alpha=config.weight_decay) if config.weight_decay else gradients
            if config.momentum:
                direction = moments[MOMENTUM].mul_(config.momentum).add_(direction)
        weights.addcmul_(direction, rates, value=-1)


def _adam_direction(gradients: Tensor, moments: dict[str, Tensor]) -> Tensor:
    steps = moments[STEPS].add_(1).double()
    first_share, second_share = ((1 - beta**steps).to(gradients.dtype) for beta in BETAS)
    first = moments[FIRST].lerp_(gradients, 1 - BETAS[0])
    second = moments[SECOND].mul_(BETAS[1]).addcmul_(gradients, gradients, value=1 - BETAS[1])
    spread = torch.div(second, second_share, out=gradients).sqrt_().add_(EPSILON).mul_(first_share)
    return torch.div(first, spread, out=gradients)
