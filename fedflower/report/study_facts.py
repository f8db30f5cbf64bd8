"""What the studies of some runs say about them in study.json."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from fedflower.report.method_names import study_file
from fedflower.report.tuning import Tuning, read_tunings
from fedflower.runs.reader import Run, read_json


@dataclass
class StudyFacts:
    baseline: str = ""
    arm_names: dict[Path, str] = field(default_factory=dict)
    tuning_of: dict[Path, Tuning] = field(default_factory=dict)

    @classmethod
    def about(cls, runs: Iterable[Run]) -> "StudyFacts":
        facts = cls()
        for parent, run in {run.path.parent: run for run in runs}.items():
            if file := study_file(run):
                study = read_json(file)
                facts.baseline = facts.baseline or str(study.get("baseline", ""))
                facts.arm_names |= {parent / name: str(arm) for name, arm in (study.get("names") or {}).items()}
                tunings = read_tunings(study, file)
                facts.tuning_of |= {parent / name: tuning for tuning in tunings for name in tuning.runs}
        return facts
