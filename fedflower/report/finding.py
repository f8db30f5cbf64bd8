"""Find the runs and studies under the folders that a user names."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedflower.base.errors import InputError
from fedflower.report.recommendation import QUESTION_FILE, SEARCH_FOLDER
from fedflower.report.tuning import TUNING_FOLDER
from fedflower.report.warnings import listed
from fedflower.runs.reader import STUDY_FILE, Run, load_run, read_json


@dataclass
class Found:
    runs: list[Run] = field(default_factory=list)
    titles: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """What the studies say went wrong, by run name. Such a run may have no folder."""
    superseded: list[str] = field(default_factory=list)
    """The runs in a tuned study's folder that are no longer its own, as after a better value was added."""

    @property
    def notes(self) -> list[str]:
        explained = {run.path.name for run in self.runs if run.info.get("error") or run.status == "finished"}
        notes = [f"Run {name} failed: {message}" for name, message in self.failures.items() if name not in explained]
        if self.superseded:
            notes.append(f"Runs that the latest tuning did not ask for are left out: {listed(self.superseded)}.")
        return notes


def is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file()


def find_runs(folders: Sequence[Path]) -> Found:
    """Each folder is a run, or holds runs at any depth."""
    found, seen = Found(), set[Path]()
    current: dict[Path, set[str]] = {}
    for top in folders:
        if not top.is_dir():
            raise InputError(f"{top} is not a folder. Give a run's folder, or a folder that holds runs.")
        runs_before = len(found.runs)
        for name, children, files in os.walk(top, followlinks=True):
            folder = Path(name).resolve()
            is_leaf = folder in seen or "run.json" in files
            children[:] = [] if is_leaf else sorted(child for child in children if not child.startswith("."))
            if QUESTION_FILE in files and SEARCH_FOLDER in children:  # trials are not scored on the test images
                children.remove(SEARCH_FOLDER)
            if folder in seen:
                continue
            seen.add(folder)
            if folder.parent in current and folder.name not in current[folder.parent]:
                found.superseded.append(folder.name)
            elif "run.json" in files:
                found.runs.append(load_run(folder))
            elif STUDY_FILE in files:
                study = read_json(folder / STUDY_FILE)
                found.titles.append(str(study.get("title") or folder.name))
                found.failures |= dict(study.get("failures") or {})
                if "tuning" in study:
                    current[folder / "runs"] = set(study.get("runs", ()))
                if TUNING_FOLDER in children and not is_run(folder / TUNING_FOLDER):
                    children.remove(TUNING_FOLDER)
        if len(found.runs) == runs_before and not any(run.path.is_relative_to(top) for run in found.runs):
            failures = "".join(f"\n{name} failed: {message}" for name, message in found.failures.items())
            raise InputError(f"{top} holds no run: there is no run.json in it or below it.{failures}")
    return found
