"""Stability bounds and excess-risk orders of FedAvg and gossip (DFedAvg).

From "Which mode is better for federated learning? Centralized or Decentralized", Theorems 1 and 2. There are m clients
with S samples each, n of them active, and T rounds of K local steps; a = 1/(1 + c) and b = c/(1 + c).
"""

import math
from dataclasses import asdict, dataclass

from fedflower.base.errors import InputError

_LIMIT = 1e15


@dataclass(frozen=True)
class Constants:
    """The loss's smoothness L, gradient noise sigma, Lipschitz constant G and ceiling U; c is step size times L."""

    smoothness: float = 1.0
    noise: float = 1.0
    lipschitz: float = 1.0
    loss_ceiling: float = 2.3
    c: float = 0.5

    def __post_init__(self) -> None:
        check_c(self.c)
        for name, value in asdict(self).items():
            # A client with one sample has no gradient noise.
            check_range(name, value, 0 if name == "noise" else 1 / _LIMIT)

    @property
    def a(self) -> float:
        return 1 / (1 + self.c)

    @property
    def b(self) -> float:
        return self.c / (1 + self.c)


@dataclass(frozen=True)
class Training:
    """The size of a job: m, T, K and S."""

    clients: int
    rounds: int = 1000
    local_steps: int = 50
    samples: int = 500

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            check_range(name, value, 1)

    @property
    def total_steps(self) -> int:
        return self.rounds * self.local_steps


@dataclass(frozen=True)
class StabilityBound:
    """A bound on the generalization gap: drift * (TK/tau)^c + exposure * tau, for any step tau in [1, TK]."""

    drift: float
    exposure: float
    constants: Constants
    total_steps: int

    def at(self, tau: float) -> float:
        tau = min(max(tau, 1), self.total_steps)
        return self.drift * (self.total_steps / tau) ** self.constants.c + self.exposure * tau

    @property
    def tau0(self) -> float:
        """The paper's tau, at which the two terms are equal."""
        return (self.drift / self.exposure) ** self.constants.a * self.total_steps**self.constants.b

    @property
    def tightest(self) -> float:
        """The bound at its true minimiser, c^a * tau0."""
        return self.at(self.constants.c**self.constants.a * self.tau0)

    @property
    def closed(self) -> float:
        """The paper's closed form: the bound at tau0, with its factor 2^(1 + a) rounded up to 4."""
        return 2 ** (2 - self.constants.a) * self.exposure * self.tau0

    @property
    def vacuous(self) -> bool:
        """No gap can exceed the loss ceiling, so a larger bound says nothing."""
        return self.closed > self.constants.loss_ceiling


def fedavg_bound(constants: Constants, training: Training, active: int) -> StabilityBound:
    """Theorem 1: 2 sigma G / (m S L) * (TK/tau)^c + n U tau / (m S)."""
    check_range("active clients", active, 1, training.clients)
    return _bound(constants, training, 1 / training.clients, active / training.clients)


def gossip_bound(constants: Constants, training: Training, kappa: float) -> StabilityBound:
    """Theorem 2: 2 sigma G / (S L) * F * (TK/tau)^c + U tau / S. Take kappa at alpha = 1 - c."""
    return _bound(constants, training, topology_factor(training.clients, kappa), 1)


def topology_factor(clients: int, kappa: float) -> float:
    """F = (1 + 6 sqrt(m) kappa) / m."""
    return (1 + 6 * math.sqrt(clients) * kappa) / clients


def fedavg_excess_risk(constants: Constants, training: Training, active: int) -> float:
    """The order 1/(nKT) + (nKT)^b / m, without its unknown constants."""
    check_range("active clients", active, 1, training.clients)
    work = active * training.total_steps
    return 1 / work + work**constants.b / training.clients


def gossip_excess_risk(constants: Constants, training: Training, kappa: float) -> float:
    """The order 1/T + F^a (KT)^b, without its unknown constants."""
    factor = topology_factor(training.clients, kappa)
    return 1 / training.rounds + factor**constants.a * training.total_steps**constants.b


def check_c(c: float) -> None:
    if not 1e-6 <= c <= 1 - 1e-6:
        raise InputError(f"c = {c} must lie strictly between 0 and 1, such as 0.5.")


def check_range(name: str, value: float, lowest: float, highest: float = _LIMIT) -> None:
    if not lowest <= value <= highest:
        raise InputError(f"{name.replace('_', '-')} = {value} must lie between {lowest:g} and {highest:g}.")


def _bound(constants: Constants, training: Training, factor: float, active_share: float) -> StabilityBound:
    drift = 2 * constants.noise * constants.lipschitz * factor / (training.samples * constants.smoothness)
    exposure = active_share * constants.loss_ceiling / training.samples
    return StabilityBound(drift, exposure, constants, training.total_steps)
