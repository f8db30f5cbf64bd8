"""An observer sees each finished round, and never changes a weight."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from fedflower.experiment.preparation import Experiment
from fedflower.protocol.messages import Job
from fedflower.runs.atomic import write_bytes
from fedflower.runs.scores import TestScores, Which
from fedflower.runs.tally import Tally
from fedflower.server.hosted_fleet import HostedFleet
from fedflower.strategies import Model, RoundResult


@dataclass(frozen=True)
class RunContext:
    folder: Path
    experiment: Experiment
    job: Job
    fleet: HostedFleet
    first_round: int

    def export(self, model: Model, server_round: int, file: Path) -> None:
        write_bytes(file, self.experiment.weights_file(model, server_round))


@dataclass(frozen=True)
class FinishedRound:
    """A round's result, and what the observers make of it."""

    result: RoundResult
    line: dict[str, Any]
    """Its line of metrics.jsonl, as far as the observers before have filled it."""
    scores: dict[Which, TestScores] = field(default_factory=dict)
    """Under "final", if it was evaluated."""
    validation: dict[str, Tally] = field(default_factory=dict)
    """The tallies, by who holds the images."""

    @property
    def number(self) -> int:
        return self.result.number

    @property
    def model(self) -> Model:
        return self.result.model


class Observer:
    """Each round, all observers `measure`, then all `record`, and then the checkpoint is committed."""

    stored_as: ClassVar[str] = ""
    """The name under which checkpoints hold its `state`. It must never change."""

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

    def begin(self) -> None:
        """`state` is in place, and the first round is about to start."""

    def reason_to_end(self) -> str:
        """A sentence, where the run should take no further round."""
        return ""

    def before_commit(self) -> None:
        """The last chance to store a file to which `state` points."""

    def committed(self, state: dict[str, Any]) -> None:
        """A checkpoint with this state is on disk, so the files of earlier ones may go."""

    def close(self) -> None:
        """The run has ended, however that came about."""
