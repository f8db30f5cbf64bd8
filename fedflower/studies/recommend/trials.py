"""Runs a candidate as far as it is needed. A run that the folder already holds is read or resumed."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from fedflower.base.errors import RunError
from fedflower.config import DEVICE_DATA, Config
from fedflower.report.recommendation import RUNS_FOLDER, SEARCH_FOLDER
from fedflower.runs.reader import Run, load_run
from fedflower.studies.recommend.family import Candidate
from fedflower.studies.recommend.hosts import Host
from fedflower.studies.recommend.question import Settings
from fedflower.studies.run_configs import identity_of

_DIVERGED = "Training diverged"
# A single test image is scored, so that no test score exists to be swayed by.
_UNSCORED: Settings = {"eval-samples": 1, "personalised": "off", "eval-clients": False, "tracker": "none"}


@dataclass(frozen=True)
class Result:
    """The outcome of a run's first `rounds` rounds. The score is None where training diverged."""

    candidate: Candidate
    run: Run
    rounds: int

    @property
    def metric(self) -> str:
        return next((line["selected_by"] for line in self.run.metrics if "selected_by" in line), "accuracy")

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
        length = "" if self.candidate.config.is_ridge else f" in {self.rounds} of {self.candidate.rounds} rounds"
        return f"{self.candidate.name}: {score}{length}"

    def total(self, name: str) -> float:
        return sum(value for number, value in self.run.curve(name).items() if number <= self.rounds)

    @property
    def cost(self) -> tuple[float, float, int]:
        """The cost of all the candidate's rounds, for breaking a tie."""
        rounds = self.candidate.rounds
        return self.candidate.seconds or 0, self.total("bytes_total") * rounds / self.rounds, rounds


def has_diverged(run: Run) -> bool:
    return _DIVERGED in run.info.get("error", "")


class Trials:
    def __init__(self, host: Host) -> None:
        self.host = host

    def try_out(self, candidate: Candidate, rounds: int, stage: str, changes: Settings | None = None) -> Result:
        config = candidate.config.replace(**_UNSCORED, **changes or {})
        if self.hides(config) and not config.is_ridge:
            # Runs with one seed begin with the same updates, and two sums of those can give one site's away.
            config = config.replace(seed=int(identity_of(config)[:8], 16))
        path = self.host.folder / SEARCH_FOLDER / identity_of(config)[:12]
        return self._said(stage, Result(candidate, self._reach(config, path, rounds, stage), rounds))

    def confirm(self, candidate: Candidate, name: str, changes: Settings) -> Result:
        """`changes` has the seed."""
        config, seed = candidate.config.replace(**changes, keep_checkpoint=False), changes["seed"]
        path, stage = self.host.folder / RUNS_FOLDER / f"{name}_seed-{seed}", f"Confirming, seed {seed}"
        return self._said(
            stage, Result(candidate, self._reach(config, path, candidate.rounds, stage), candidate.rounds)
        )

    @staticmethod
    def hides(config: Config) -> bool:
        return config.blind_server == "on" and config.dataset == DEVICE_DATA

    def _said(self, stage: str, result: Result) -> Result:
        self.host.say(f"{stage}: {result}")
        return result

    def _reach(self, config: Config, path: Path, rounds: int, label: str) -> Run:
        run = load_run(path) if (path / "run.json").exists() else None
        if run and (has_diverged(run) or (run.config.num_server_rounds >= rounds and run.status == "finished")):
            return run
        with self.host.display(label) as display:
            if run:
                outcome = self.host.resume_run(run, max(rounds, run.config.num_server_rounds), display)
            else:
                short = config.replace(num_server_rounds=rounds, checkpoint_every=config.eval_every, report=False)
                # A head that lacks a site is not the one in the table, and its totals would give away that site's sums.
                needs_all = config.is_ridge or (config.fits_ridge and self.hides(config))
                outcome = self.host.start_run(short.replace(quorum=1.0) if needs_all else short, path, display)
        if outcome.errors and _DIVERGED not in outcome.error:
            raise RunError(f"{label} failed: {outcome.error}")
        return load_run(path)
