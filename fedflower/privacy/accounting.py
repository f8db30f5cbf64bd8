"""Epsilon and noise, from the Rényi accountant of Google's dp-accounting. Neighbouring data sets differ by one unit."""

import logging
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from fedflower.base.errors import InputError
from fedflower.config import Config

# Fractional orders are slow to compute, and matter most where they are small.
ORDERS = (
    *(tenths / 10 for tenths in (*range(11, 20), *range(20, 50, 2), *range(50, 80, 5))),
    *range(8, 64), 80, 96, 128, 192, 256, 512, 1024,
)  # fmt: skip
_NO_NOISE, _LEAST_NOISE, _MOST_NOISE = 1e-6, 0.1, 1e5


class Release(NamedTuple):
    """What one client, or the server, releases in one round: steps of the Gaussian mechanism on Poisson samples."""

    noise_multiplier: float
    sampling_rate: float
    steps: int

    @classmethod
    def of_images(cls, config: Config, images: int, noise_multiplier: float = 0.0) -> Self:
        if config.is_ridge:  # its sums are one release of all images
            return cls(noise_multiplier, 1.0, 1)
        batches = math.ceil(images / config.batch_size)
        steps = (config.local_steps or config.local_epochs * batches) if images else 0
        return cls(noise_multiplier, 1 / max(1, batches), steps)


Spending = Mapping[Release, int]
"""How often each kind of release was made."""


def epsilon(spending: Spending, delta: float) -> float:
    return epsilon_of(renyi_cost(spending), delta)


def renyi_cost(spending: Spending) -> np.ndarray:
    """The cost at each of the orders. Such costs add up."""
    costs = (count * turn.steps * _step_cost(*turn[:2]) for turn, count in spending.items() if count and turn.steps)
    return sum(costs, np.zeros(len(ORDERS)))


def epsilon_of(cost: np.ndarray, delta: float) -> float:
    if not cost.any():
        return 0.0
    from dp_accounting.rdp import compute_epsilon

    return float(compute_epsilon(ORDERS, cost, delta)[0])


def calibrated(turn: Release, turns: int, budget: float, delta: float) -> Release:
    """The release with the least noise, to 0.1%, at which `turns` of them stay within the budget."""
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        spending = {turn._replace(noise_multiplier=math.exp(log_noise)): turns}
        return math.log((epsilon(spending, delta) + 1e-12) / budget)

    low, high = 0.0, math.log(_MOST_NOISE)
    if excess(high) > 0:
        raise InputError(f"No noise keeps {turns:,} rounds within the budget. Raise dp-epsilon, or dp-delta.")
    if excess(low) <= 0:
        low, high = math.log(_LEAST_NOISE), low
    log_noise = low if excess(low) <= 0 else brentq(excess, low, high, xtol=5e-4)
    while excess(log_noise) > 0:
        log_noise += 5e-4
    return turn._replace(noise_multiplier=math.exp(log_noise))


@lru_cache(maxsize=4096)
def _step_cost(noise_multiplier: float, sampling_rate: float) -> np.ndarray:
    import dp_accounting

    if noise_multiplier < _NO_NOISE:  # its sums overflow there, and the NaN would come out as an epsilon of 0
        return np.full(len(ORDERS), np.inf)
    # It warns of each order whose series is slow to converge. It leaves those out, which is the safe side.
    logging.getLogger("absl").setLevel(logging.ERROR)
    step = dp_accounting.PoissonSampledDpEvent(sampling_rate, dp_accounting.GaussianDpEvent(noise_multiplier))
    return dp_accounting.rdp.RdpAccountant(ORDERS).compose(step).rdp
