"""Where the runs and surveys of `recommend` and `audit` take place. What the folder already holds is not done again."""

import sys
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from fedflower.base.errors import RunError
from fedflower.base.text import printable
from fedflower.config import Config
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.preparation import Experiment
from fedflower.launch.progress import Display, RunOutcome
from fedflower.protocol.events import Event, Note, RoundEnded, RunEnded
from fedflower.report.recommendation import SEARCH_FOLDER
from fedflower.runs.atomic import write_bytes
from fedflower.runs.checkpoint import checksum
from fedflower.runs.reader import Run
from fedflower.studies.recommend.question import Settings

Findings = TypeVar("Findings", bound=BaseModel)
_FOR_A_SURVEY: Settings = {"links": "", "tracker": "none", "tensorboard": False, "eval-samples": 0, "output-dir": ""}


class Host(ExitStack):
    least_run_seconds: float
    """What a run takes that has nothing to compute."""

    def __init__(self, folder: Path, quiet: bool = False) -> None:
        super().__init__()
        self.folder, self.quiet = folder, quiet

    @abstractmethod
    def inputs(self, config: Config) -> Inputs: ...

    @abstractmethod
    def class_counts(self, inputs: Inputs) -> Sequence[int]: ...

    @abstractmethod
    def identity(self, inputs: Inputs) -> dict[str, Any]:
        """What, beside the keys, decides an answer."""

    @abstractmethod
    def run_seconds(self, experiment: Experiment, on_the_links: float | None) -> float:
        """A forecast of the real time."""

    @abstractmethod
    def folder_on_the_server(self, run: Run) -> str: ...

    @abstractmethod
    def start_run(self, config: Config, path: Path, display: Display) -> RunOutcome: ...

    @abstractmethod
    def resume_run(self, run: Run, rounds: int, display: Display) -> RunOutcome: ...

    @abstractmethod
    def _submit(self, config: Config, display: Display) -> RunOutcome: ...

    def make_room_for(self, experiment: Experiment) -> None:
        """The next runs are like this one. It raises InputError where they do not fit."""

    def survey(self, config: Config, request: BaseModel, kind: type[Findings], label: str) -> Findings:
        key = checksum([config.deciding_settings(), request.model_dump()])[:12]
        if not (file := self.folder / SEARCH_FOLDER / f"survey-{key}.json").exists():
            write_bytes(file, self._findings(config, request, label).encode())
        return kind.model_validate_json(file.read_bytes())

    def display(self, label: str) -> Display:
        return _ProgressOnly(label, self)

    def say(self, text: str) -> None:
        if not self.quiet:
            print(printable(text), file=sys.stderr, flush=True)

    def _findings(self, config: Config, request: BaseModel, label: str) -> str:
        self.say(f"{label}.")
        with self.display(label) as display:
            outcome = self._submit(config.replace(**_FOR_A_SURVEY, survey=request.model_dump_json()), display)
        if outcome.errors:
            raise RunError(f"{label} failed: {outcome.error}")
        return outcome.findings

    def heard(self, note: str) -> None:
        """A run has said this."""


class _ProgressOnly(Display):
    """A run's own summary gives its test score, which must play no part here."""

    def __init__(self, label: str, host: Host) -> None:
        super().__init__([label], host.quiet, terse=True)
        self._host = host

    def show(self, event: Event) -> None:
        match event:
            case RunEnded():
                self.outcomes[0].end(event)
                self._index += 1
            case RoundEnded(rounds=1):
                pass
            case RoundEnded():
                super().show(RoundEnded(round=event.round, rounds=event.rounds, train_loss=event.train_loss))
            case Note():
                self._host.heard(event.text)
            case _:
                super().show(event)

    def _label(self) -> str:
        return self.names[0].partition(":")[0]
