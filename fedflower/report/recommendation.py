"""recommendation.json, which `fedflower recommend` writes and its report opens with."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedflower.base.errors import InputError
from fedflower.base.machine import in_bytes, in_time
from fedflower.config import Scalar
from fedflower.report.table import Column, Table, count, percent

RECOMMENDATION_FILE, QUESTION_FILE, SEARCH_FOLDER = "recommendation.json", "question.json", "search"
PARTS = ("Recommended", "Runner-up", "Alone", "Pooled")
"""The labels of its runs, in the order in which the report shows them."""


class Outcome(BaseModel):
    """A plan's scores on the test images. `score` is the mean of `scores`, which has one per seed."""

    name: str
    score: float
    scores: list[float] = []
    settings: dict[str, Scalar] = {}
    validation_score: float | None = None
    rounds: int | None = None
    simulated_seconds: float | None = None
    bytes_total: float | None = None
    bottleneck: str | None = None


class Trial(BaseModel):
    """A plan's validation scores. The early one is from the first third of the rounds. A failure has none."""

    name: str
    settings: dict[str, Scalar]
    rounds: int
    rounds_run: int
    early_score: float | None
    validation_score: float | None
    simulated_seconds: float | None
    bytes_total: float
    remark: str


class SiteGain(BaseModel):
    site: str
    federated: float
    alone: float
    test_images: int = 0
    """The site's own. Where it has none, its scores are estimates."""


class Recommendation(BaseModel):
    metric: str
    best: Outcome
    baselines: dict[str, Outcome]
    finalists: list[Outcome]
    sites: list[SiteGain]
    trials: list[Trial]
    images_trained: dict[str, int]
    """By the search, and by the runs that confirm it."""
    federating_pays: bool
    answer: list[str]
    command: str

    @classmethod
    def read(cls, folder: Path) -> "Recommendation | None":
        file = folder / RECOMMENDATION_FILE
        try:
            return cls.model_validate_json(file.read_bytes()) if file.is_file() else None
        except ValidationError:
            raise InputError(f"{file} is damaged. The same `fedflower recommend` command writes it again.") from None

    def trial_table(self) -> Table:
        columns = [
            Column("Candidate", "name"),
            Column("Rounds", "rounds", count),
            Column("Rounds run", "rounds_run", count),
            Column("Early score, %", "early_score", percent),
            Column("Full score, %", "validation_score", percent),
            Column("Time for all rounds", "simulated_seconds", in_time),
            Column("Traffic", "bytes_total", in_bytes),
            Column("Remark", "remark"),
        ]
        rows = [[getattr(trial, column.name) for column in columns] for trial in self.trials]
        caption = "Every candidate, in the order tried. These scores are on validation images, from one seed."
        return Table(columns, rows, caption)
