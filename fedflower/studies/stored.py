"""A study's folder, read for a script or a notebook."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedflower.report.comparison import compare_runs
from fedflower.report.finding import find_runs
from fedflower.report.results import accuracy_table, terminal_table, validation_table, verdict_table
from fedflower.report.rounds import rounds_frame
from fedflower.report.tuning import tuning_table
from fedflower.runs.reader import Run

if TYPE_CHECKING:
    from pandas import DataFrame


class StoredStudy:
    """Each DataFrame has the columns and the numbers of one CSV file of the report. Scores are shares in 0..1."""

    def __init__(self, folder: Path, baseline: str = "") -> None:
        found = find_runs([folder])
        self._comparison = compare_runs(found.runs, baseline)
        self.path, self.title = folder, next(iter(found.titles), folder.name)
        self.runs: dict[str, Run] = {run.path.name: run for run in found.runs}
        self.verdicts, self.notes = self._comparison.verdicts, [*self._comparison.notes, *found.notes]

    def table(self) -> "DataFrame":
        """A row for each setting, with its test score over the seeds, and its difference from the baseline."""
        return accuracy_table(self._comparison).to_frame()

    def rounds(self) -> "DataFrame":
        """A row for each round of each run, with every number that the round recorded."""
        return rounds_frame(self._comparison.groups)

    def comparisons(self) -> "DataFrame":
        """A row for each verdict."""
        return verdict_table(self._comparison.all_duels).to_frame()

    def validation(self) -> "DataFrame":
        """A row for each setting with `validation-share`, with its scores on those images."""
        return validation_table(self._comparison.groups).to_frame()

    def tuning(self) -> "DataFrame":
        """A row for each trial."""
        return tuning_table(self._comparison.tunings).to_frame()

    def summary(self) -> str:
        """What the command prints at the end."""
        return "\n".join([terminal_table(self._comparison).to_text(), *self.verdicts, *self._comparison.notes])

    def __repr__(self) -> str:
        return f"<Study {self.title!r}: {len(self._comparison.groups)} settings, {len(self.runs)} runs in {self.path}>"


def load_study(folder: str | Path, baseline: str = "") -> StoredStudy:
    """Open a study, or any folder that holds runs. `baseline` names the method that the others are judged against."""
    return StoredStudy(Path(folder).expanduser().resolve(), baseline)
