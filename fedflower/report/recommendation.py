"""recommendation.json, which `fedflower recommend` writes, and its tables."""

from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, computed_field

from fedflower.base.machine import in_bytes, in_time
from fedflower.base.text import printable
from fedflower.config import Scalar
from fedflower.report.table import Cell, Column, Table, count

RECOMMENDATION_FILE, QUESTION_FILE = "recommendation.json", "question.json"
SEARCH_FOLDER, RUNS_FOLDER = "search", "runs"


class Outcome(BaseModel):
    """A plan's scores on the test images. `score` is the mean of `scores`, which has one per seed."""

    name: str
    score: float
    interval: tuple[float, float] | None = None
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
    """A site without test images has no scores."""

    site: str
    test_images: int = 0
    has_own_test_images: bool = True
    alone: float | None = None
    federated: float | None = None
    gain: float | None = None
    gain_interval: tuple[float, float] | None = None
    unseen: float | None = None

    @property
    def clearly_gains(self) -> bool:
        return bool(self.gain_interval and self.gain_interval[0] > 0)


class Recommendation(BaseModel):
    pays: Literal["yes", "no", "unclear"]
    metric: str
    best: Outcome
    baselines: dict[str, Outcome]
    finalists: list[Outcome]
    sites: list[SiteGain]
    mean_of_sites: SiteGain
    trials: list[Trial]
    images_trained: dict[str, int]
    """By the search, by the baselines' own trials, and by the runs that confirm the answer."""
    answer: list[str]
    """The headline, and then the paragraphs that follow the table."""
    theory: list[str]
    trained_model: str
    """The folder of the run that was scored, on the machine of its server."""
    command: str
    alone_command: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def site_scores(self) -> dict[str, dict[str, float | None]]:
        return {row.site: row.model_dump(include={"test_images", "alone", "federated", "unseen"}) for row in self.sites}

    @property
    def commands(self) -> list[tuple[str, str]]:
        """Each with the sentence that leads to it."""
        alone = "A site trains alone with this, where FOLDER holds its images:", self.alone_command
        lead = "To federate all the same, this trains" if self.pays == "no" else "This trains"
        deploy = f"{lead} the plan on your fleet:", self.command
        return {"yes": [deploy], "no": [alone, deploy], "unclear": [deploy, alone]}[self.pays]

    def site_table(self) -> Table:
        def cells(row: SiteGain) -> list[Cell]:
            interval = row.gain_interval and " to ".join(map(_points, row.gain_interval))
            return [printable(row.site), row.test_images, row.alone, row.federated, row.gain, interval, row.unseen]

        columns = [
            Column("Site", "site"),
            Column("Test images", "test_images", count),
            Column("Alone, %", "alone", _percent),
            Column("Federated, %", "federated", _percent),
            Column("Gain", "gain", _points),
            Column("95% interval", "interval", _to_the_right),
            Column("Unseen, %", "unseen", _percent),
        ]
        borrowing = sum(not row.has_own_test_images for row in self.sites)
        images = (
            "each site's own test images"
            if not borrowing
            else "the test images, which belong to no site"
            if borrowing == len(self.sites)
            else "a site's own test images, or where it has none, on those that belong to no site"
        )
        caption = (
            f"{self.metric.replace('_', ' ').capitalize()} on {images}. The gain is in points. Unseen is the score "
            "under a federated model that never saw that site."
        )
        return Table(columns, list(map(cells, [*self.sites, self.mean_of_sites])), caption)

    def trial_table(self) -> Table:
        columns = [
            Column("Candidate", "name"),
            Column("Rounds", "rounds", count),
            Column("Rounds run", "rounds_run", count),
            Column("Early score, %", "early_score", _percent),
            Column("Full score, %", "validation_score", _percent),
            Column("Time for all rounds", "simulated_seconds", in_time),
            Column("Traffic", "bytes_total", in_bytes),
            Column("Remark", "remark"),
        ]
        rows = [[getattr(trial, column.name) for column in columns] for trial in self.trials]
        rows = [[None if cell == "" else cell for cell in row] for row in rows]
        caption = "Every candidate, in the order tried. These scores are on validation images, from one seed."
        return Table(columns, rows, caption)


_to_the_right: Callable[[str], str] = "{}".format


def _percent(share: float) -> str:
    return f"{100 * share:.1f}"


def _points(gain: float) -> str:
    return f"{100 * gain:+z.1f}"
