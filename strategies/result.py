"""What a round leaves behind. Nothing in it changes afterwards."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .arrays import Model

EXAMPLES = "num-examples"


@dataclass(frozen=True)
class Update:
    """One client's trained model, which has passed the server's checks."""

    client: int
    model: Model
    examples: float
    """Its number of training images, and 0 where it took no step."""
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Replies:
    """How one phase of a round went."""

    metrics: Mapping[int, Mapping[str, float]]
    """The numbers from each client that answered, in the order of the clients."""
    failures: Mapping[int, str]
    """Why each of the others did not."""

    @property
    def answered(self) -> list[int]:
        return list(self.metrics)

    def mean_metrics(self) -> dict[str, float]:
        """Each metric's mean, weighted by examples. A personalised score counts each client once."""
        means = {}
        for name in sorted({name for metrics in self.metrics.values() for name in metrics} - {EXAMPLES}):
            reports = [metrics for metrics in self.metrics.values() if name in metrics]
            weights = [1 if name.startswith("personalised") else metrics.get(EXAMPLES, 1) for metrics in reports]
            if total := sum(weights):
                means[name] = sum(w * metrics[name] for w, metrics in zip(weights, reports, strict=True)) / total
        return means


@dataclass(frozen=True)
class Traffic:
    """A round's bytes. The first four are what the algorithm needs: a party's figure is what it sends and receives."""

    per_client: int  # the mean over those that took part
    busiest_client: int
    server: int
    total: int  # each transfer once
    downloads: Mapping[int, int]
    """What each client that answered would fetch from the server as a device, with the models that it only relays."""
    uploads: Mapping[int, int]
    relayed: int
    """The arrays that really passed through Flower, in both directions."""

    @property
    def uploaded(self) -> int:
        return sum(self.uploads.values())


@dataclass(frozen=True)
class RoundResult:
    number: int
    model: Model
    """The model that is evaluated. Its arrays are read-only."""
    questions: tuple[Replies, ...]
    """One for each time that the strategy asked."""
    training: Replies
    evaluation: Replies
    extra_metrics: Mapping[str, float]
    traffic: Traffic
