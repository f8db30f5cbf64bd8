"""An observer sees each finished round, and never changes the training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save

from fedflower.experiment.preparation import Experiment
from fedflower.protocol.messages import Job
from fedflower.runs.atomic import write_bytes
from fedflower.server.hosted_fleet import HostedFleet
from fedflower.strategies import Model, RoundStrategy


@dataclass(frozen=True)
class RunContext:
    folder: Path
    experiment: Experiment
    job: Job
    fleet: HostedFleet
    strategy: RoundStrategy
    first_round: int

    def export(self, model: Model, server_round: int, file: Path) -> None:
        state = self.experiment.network.stock_state(model, self.experiment.initial_state)
        write_bytes(file, save(state, {"round": str(server_round)}))


@dataclass(frozen=True)
class FinishedRound:
    number: int
    model: Model
    line: dict[str, Any]
    """Its line of metrics.jsonl, as far as the observers before have filled it."""


class Observer:
    """Each round, all observers `measure`, then all `record`, and then the checkpoint is committed."""

    def __init__(self, run: RunContext) -> None:
        self.run, self.config = run, run.experiment.config
        self.state: dict[str, Any] = {}
        """JSON that the checkpoint holds for this observer. A resumed run finds it here again."""

    def see_client(self, server_round: int, client: int, model: Model) -> None:
        """A client's trained model has been accepted."""

    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        """Fields for the round's line."""
        return {}

    def record(self, finished: FinishedRound) -> None:
        """The line is complete."""

    def close(self) -> None:
        """The run has ended, however that came about."""
