"""Runs a candidate as far as it is needed. A run that the folder already holds is read or resumed."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from fedflower.base.errors import RunError
from fedflower.config import Config, Scalar
from fedflower.launch.progress import Display
from fedflower.launch.session import Session
from fedflower.protocol.events import Event, RoundEnded, RunEnded
from fedflower.report.recommendation import SEARCH_FOLDER
from fedflower.runs.reader import Run, load_run
from fedflower.studies.grid import identity_of
from fedflower.studies.recommend.question import Candidate

_DIVERGED = "Training diverged"


@dataclass(frozen=True)
class Result:
    """The outcome of a run's first `rounds` rounds. The score is None where training diverged."""

    candidate: Candidate
    run: Run
    rounds: int

    @property
    def metric(self) -> str:
        return next(iter(self._selected_by), "accuracy")

    @property
    def score(self) -> float | None:
        """The mean of the two best validation scores, since one alone is too often luck. A loss counts negative."""
        if has_diverged(self.run) and len(self.run.metrics) < self.rounds:
            return None
        sign, curve = -1 if self.metric == "loss" else 1, self.run.curve(f"validation_{self.metric}")
        best = sorted(sign * value for number, value in curve.items() if number <= self.rounds)[-2:]
        return statistics.fmean(best) if best else None

    def __str__(self) -> str:
        score = (
            "it diverged" if self.score is None else f"validation {self.metric.replace('_', ' ')} {abs(self.score):.3f}"
        )
        return f"{self.candidate.name}: {score} in {self.rounds} of {self.candidate.rounds} rounds"

    def total(self, name: str) -> float:
        return sum(value for number, value in self.run.curve(name).items() if number <= self.rounds)

    @property
    def cost(self) -> tuple[float, float, int]:
        """The cost of all the candidate's rounds, for breaking a tie."""
        rounds = self.candidate.rounds
        return self.candidate.seconds or 0, self.total("bytes_total") * rounds / self.rounds, rounds

    @property
    def _selected_by(self) -> list[str]:
        return [line["selected_by"] for line in self.run.metrics if "selected_by" in line]


def has_diverged(run: Run) -> bool:
    return _DIVERGED in run.info.get("error", "")


class _ProgressOnly(Display):
    """A run's own summary gives its test score, which must play no part here."""

    def show(self, event: Event) -> None:
        match event:
            case RunEnded():
                self.outcomes[0].errors, self.outcomes[0].ended = event.error.splitlines(), True
            case RoundEnded():
                super().show(RoundEnded(round=event.round, rounds=event.rounds, train_loss=event.train_loss))
            case _:
                super().show(event)

    def _label(self) -> str:
        return self.names[0].partition(":")[0]


class Trials:
    def __init__(self, session: Session, folder: Path, quiet: bool = False) -> None:
        self.session, self.folder, self.quiet = session, folder, quiet

    def try_out(self, candidate: Candidate, rounds: int, label: str) -> Result:
        """A trial is scored on a single test image, so that no test score exists to be swayed by."""
        config = candidate.config.replace(eval_samples=1, personalised="off", eval_clients=False, tracker="none")
        path = self.folder / SEARCH_FOLDER / identity_of(config)[:12]
        return Result(candidate, self._reach(config, path, rounds, label), rounds)

    def confirm(self, candidate: Candidate, name: str, seed: int, label: str) -> Result:
        config = candidate.config.replace(seed=seed, keep_checkpoint=False)
        path = self.folder / "runs" / f"{name}_seed-{seed}"
        return Result(candidate, self._reach(config, path, candidate.rounds, label), candidate.rounds)

    def _reach(self, config: Config, path: Path, rounds: int, label: str) -> Run:
        request: dict[str, Scalar] = {"resume": str(path), "resume-rounds": rounds}
        if not (path / "run.json").exists():
            short = {"num_server_rounds": rounds, "checkpoint_every": config.eval_every, "report": False}
            request = config.replace(**short, output_dir=str(path)).to_dict()
        elif has_diverged(run := load_run(path)) or (
            run.config.num_server_rounds >= rounds and run.status == "finished"
        ):
            return run
        else:
            request["resume-rounds"] = max(rounds, run.config.num_server_rounds)
        with _ProgressOnly([label], self.quiet, terse=True) as display:
            outcome = self.session.run(request, display)
        if outcome.errors and _DIVERGED not in outcome.error:
            raise RunError(f"{label} failed: {outcome.error}")
        return load_run(path)
