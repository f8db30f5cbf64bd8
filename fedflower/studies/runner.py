"""Run a study: skip what is finished, resume what is broken, and go on after a failure."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedflower.base.errors import InputError, RunError
from fedflower.base.text import counted
from fedflower.config import Config
from fedflower.report import write_report
from fedflower.report.tuning import TUNING_FOLDER
from fedflower.runs.atomic import write_json
from fedflower.runs.reader import STUDY_FILE, read_json
from fedflower.studies.choosing import with_chosen_runs
from fedflower.studies.cost import StudyCost, estimate
from fedflower.studies.expansion import Study
from fedflower.studies.parts import StudyPart, bookkeeping, live_parts
from fedflower.studies.queueing import Request, request_for, run_all
from fedflower.studies.run_configs import identity_of
from fedflower.studies.stock import adopt_stored_names, run_folder, take_stock
from fedflower.studies.stored import StoredStudy, load_study

_TRIAL = f"{TUNING_FOLDER}/"


@dataclass
class _Backlog:
    """What is left of a study's trials and runs. The name of a trial begins with its folder."""

    names: list[str] = field(default_factory=list)
    pending: dict[str, Config] = field(default_factory=dict)
    rounds_done: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, study: Study, folder: Path) -> "_Backlog":
        backlog = cls()
        for prefix, runs in ((_TRIAL, study.trials), ("", study.runs)):
            backlog.names += [prefix + name for name in runs]
            pending, rounds_done, failures = take_stock(runs, folder / prefix)
            backlog.pending |= {prefix + name: config for name, config in pending.items()}
            backlog.rounds_done |= {prefix + name: rounds for name, rounds in rounds_done.items()}
            backlog.failures |= {prefix + name: why for name, why in failures.items()}
        return backlog

    def requests(self, folder: Path, skipped: Mapping[str, str], trials: bool) -> dict[str, Request]:
        home = folder / TUNING_FOLDER if trials else folder
        return {
            name: request_for(config, run_folder(home, name.removeprefix(_TRIAL)), name in self.rounds_done)
            for name, config in self.pending.items()
            if name not in skipped and name.startswith(_TRIAL) == trials
        }


def run_sweep(study: Study, folder: Path, nodes: int | None = None, quiet: bool = False) -> StoredStudy:
    """Run all of it, and write the report. Raises RunError after that, where a run has failed."""
    folder = folder.expanduser().resolve()
    failures, _ = run_part(study, folder, StudyPart(), nodes, quiet=quiet)
    if has_results(folder):
        write_report([folder])
    raise_failures(failures)
    return load_study(folder)


def run_part(
    study: Study, folder: Path, part: StudyPart, nodes: int | None = None, dry_run: bool = False, quiet: bool = False
) -> tuple[dict[str, str], bool]:
    """Returns the failures, and whether the study has ended with this part. If so, they are those of all parts."""
    if folder.is_file() or (any(folder.glob("[!.]*")) and not _holds_a_study(folder)):
        raise InputError(f"{folder} is not empty, and holds no study. Choose a new or an empty folder.")
    adopt_stored_names(study.runs, folder)
    adopt_stored_names(study.trials, folder / TUNING_FOLDER)
    share = part.share_of(study)
    known = with_chosen_runs(share, folder)
    backlog = _Backlog.of(known, folder)
    cost = _announce(known, backlog, part, quiet)
    failures, log = backlog.failures, folder / part.log_file
    if cost:
        cost.check_disk(folder)
    if dry_run:
        return failures, False
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as running:
        with bookkeeping(folder):
            part.check_free(folder)
            running.enter_context(part.lock(folder))
            _record(study, folder, backlog.names, failures)
        if cost and (trials := backlog.requests(folder, failures, trials=True)):
            failures |= run_all(trials, cost.placement, nodes, log, quiet)
            backlog = _Backlog.of(with_chosen_runs(share, folder), folder)
            failures = backlog.failures | failures
            with bookkeeping(folder):
                _record(study, folder, backlog.names, failures)
        if cost:
            failures |= run_all(backlog.requests(folder, failures, trials=False), cost.placement, nodes, log, quiet)
        with bookkeeping(folder):
            whole, of_all = _record(study, folder, backlog.names, failures)
            running.close()
            has_ended = part.count == 1 or (
                not any(live_parts(folder)) and _Backlog.of(whole, folder).pending.keys() <= of_all.keys()
            )
    return (of_all if has_ended else failures), has_ended


def has_results(folder: Path) -> bool:
    """Whether a study that has ended has any run to report on."""
    recorded = read_json(folder / STUDY_FILE)
    return any(name not in recorded["failures"] for name in recorded["runs"])


def raise_failures(failures: Mapping[str, str]) -> None:
    if failures:
        listed = "\n".join(f"  {name}: {' '.join(why.split())}" for name, why in failures.items())
        raise RunError(f"{len(failures)} of the runs failed. The same command tries them again.\n{listed}")


def _announce(study: Study, backlog: _Backlog, part: StudyPart, quiet: bool) -> StudyCost | None:
    """Say what is left to do and what it costs. Runs that are refused join the backlog's failures."""

    def say(*lines: str) -> None:
        if not quiet:
            print(*lines, sep="\n", file=sys.stderr, flush=True)

    # Until an arm is tuned, the runs of the middle one of its candidates stand for its cost.
    later = [search.runs_of(search.candidates[len(search.candidates) // 2]) for search in study.searches]
    stand_ins = {f"{index}/{name}": config for index, runs in enumerate(later) for name, config in runs.items()}
    trials = f"{counted(len(study.trials), 'trial')} and " * bool(study.trials)
    finished = len(backlog.names) - len(backlog.pending) - len(backlog.failures)
    say(
        f"{study.title}{f', {part}' * (part.count > 1)}: {trials}{counted(len(study.runs) + len(stand_ins), 'run')}, "
        f"{finished} finished, {len(backlog.rounds_done)} to resume.",
        *study.notes,
    )
    if not backlog.pending:
        return None
    cost = estimate(backlog.pending | stand_ins, backlog.rounds_done, 1 + bool(later), any_must_run=part.count == 1)
    backlog.failures |= {name: why for name, why in cost.refusals.items() if name not in stand_ins}
    say(f"They need {cost.describe()}.", *(f"{name} cannot run: {why}" for name, why in backlog.failures.items()))
    return cost


def _holds_a_study(folder: Path) -> bool:
    """Another program's file may have the same name."""
    return (folder / STUDY_FILE).exists() and {"title", "runs", "failures"} <= read_json(folder / STUDY_FILE).keys()


def _record(study: Study, folder: Path, own: list[str], failures: dict[str, str]) -> tuple[Study, dict[str, str]]:
    """Returns the whole study as far as it is tuned, and the failures of all parts in its order."""
    study, file, skipped = with_chosen_runs(study, folder), folder / STUDY_FILE, set(own)
    before = read_json(file).get("failures", {}) if file.exists() else {}
    failures = {name: why for name, why in before.items() if name not in skipped} | failures
    order = [*(_TRIAL + name for name in study.trials), *study.runs]
    failures = {name: failures[name] for name in order if name in failures}
    names = {name: arm for name, config in study.runs.items() if (arm := study.arm_names.get(identity_of(config)))}
    content: dict[str, Any] = {"title": study.title, "runs": list(study.runs), "failures": failures}
    content |= {"names": names, "baseline": study.baseline} if names else {}
    content |= {"tuning": [tuning.model_dump() for tuning in study.tunings]} if study.trials else {}
    write_json(file, content, indent=2)
    return study, failures
