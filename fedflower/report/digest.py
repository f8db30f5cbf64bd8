"""What a report keeps of one run: a few numbers a round, however many clients its lines describe."""

import math
from collections import Counter, defaultdict
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedflower.report.checks import check_metrics
from fedflower.report.outliers import outliers_of
from fedflower.report.warnings import run_warnings
from fedflower.runs.reader import Run

DIVERGED = "Training diverged"
"""What the error of such a run says, in every release."""
VALIDATION_SCORES = ("validation_accuracy", "validation_balanced_accuracy", "validation_loss")
_SUMMARIZED = ("test_accuracy", "balanced_accuracy", "macro_f1", "personalised_accuracy", *VALIDATION_SCORES)


@dataclass
class MissedTurns:
    first_round: int
    turns: int = 0
    clients: set[int] = field(default_factory=set)


class Digest(Run):
    """It reads the run's lines once. Do not ask it for `metrics`, which would bring them all back."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.path, run.config, run.info)
        run = copy(run)  # so that the caller's run does not keep the lines either
        check_metrics(run)
        lines = run.metrics
        self.rounds_done, self.columns = len(lines), _columns(lines)
        self.outliers = outliers_of(run)
        self.warnings = run_warnings(run, self.outliers)
        self.missed_turns = _missed_turns(lines)
        self.failed_turns = sum(len(line.get("failed_clients") or ()) for line in lines)
        self.clients_asked = {len(line.get("clients") or ()) + len(line.get("failed_clients") or ()) for line in lines}
        self.client_spans = {
            line["round"]: np.percentile(each, [0, 50, 100])
            for line in lines
            if (each := [score for score in (line.get("client_accuracy") or {}).values() if score is not None])
        }
        self.delays = _delays(run)
        scores = run.scores()
        self.class_shares = (
            tuple(sorted(round(images / scores.tally.images, 9) for images in scores.tally.support.values()))
            if scores
            else ()
        )
        self.test_images = scores.tally.images if scores else (run.info.get("data") or {}).get("test_images", 0)
        self._summaries, self._best_round = {name: run.accuracy(name) for name in _SUMMARIZED}, run.best_round
        self._last_evaluation = {k: v for k, v in run._last_evaluation.items() if isinstance(v, int | float)}
        self.traits = run.traits

    @classmethod
    def of(cls, run: Run) -> "Digest":
        return run if isinstance(run, Digest) else cls(run)

    @property
    def best_round(self) -> int | None:
        return self._best_round

    def accuracy(self, name: str = "test_accuracy") -> dict[str, float]:
        return self._summaries[name]

    def column(self, name: str) -> np.ndarray:
        """A value for each round, which is NaN where the round has none."""
        return self.columns[name] if name in self.columns else np.full(self.rounds_done, math.nan)

    def curve(self, name: str) -> dict[int, float]:
        values = enumerate(self.column(name).tolist(), start=1)
        return {number: value for number, value in values if not math.isnan(value)}


def has_diverged(run: Run) -> bool:
    """It stopped since its models turned into NaN. That is a result, and the same seed would give it again."""
    return run.status == "stopped" and DIVERGED in str(run.info.get("error"))


def _columns(lines: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    columns = defaultdict[str, np.ndarray](lambda: np.full(len(lines), math.nan))
    for index, line in enumerate(lines):
        for name, value in line.items():
            if type(value) in (int, float):
                columns[name][index] = value
    return dict(columns)


def _missed_turns(lines: list[dict[str, Any]]) -> dict[str, MissedTurns]:
    by_reason: dict[str, MissedTurns] = {}
    for line in lines:
        for client, reason in (line.get("failures") or {}).items():
            missed = by_reason.setdefault(str(reason), MissedTurns(line["round"]))
            missed.turns += 1
            missed.clients.add(int(client))
    return by_reason


def _delays(run: Run) -> dict[str, Counter[str]]:
    """For each site, the seconds by cause of the rounds in which it was the slowest."""
    by_site = defaultdict[str, Counter[str]](Counter)
    for line in run.metrics:
        if line.get("slowest_client") is not None:
            by_site[run.client_name(line["slowest_client"])].update(line["simulated_parts"])
    return dict(by_site)
