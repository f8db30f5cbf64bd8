"""Run a study: skip what is finished, resume what is broken, and go on after a failure."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from fedflower.base.errors import InputError, RunError
from fedflower.base.text import counted
from fedflower.config import OPERATIONAL_KEYS, Config, Scalar
from fedflower.experiment.graphs import with_embedded_topology
from fedflower.launch.progress import Display
from fedflower.launch.runner import mark_if_abandoned, simulate
from fedflower.launch.simulation import simulation_runtime
from fedflower.models.names import libraries_for
from fedflower.runs.atomic import write_json
from fedflower.runs.reader import STUDY_FILE, read_json
from fedflower.studies.cost import StudyCost, estimate
from fedflower.studies.grid import Study, identity_of
from fedflower.studies.parts import StudyPart, bookkeeping, live_parts
from fedflower.studies.stock import adopt_stored_names, take_stock
from fedflower.studies.stock import run_folder as run_folder


def run_study(study: Study, folder: Path, nodes: int | None = None, dry_run: bool = False) -> dict[str, str]:
    """Returns why each run that failed did so."""
    return run_part(study, folder, StudyPart(), nodes, dry_run)[0]


def run_part(
    study: Study, folder: Path, part: StudyPart, nodes: int | None = None, dry_run: bool = False
) -> tuple[dict[str, str], bool]:
    """Returns the failures, and whether the study has ended with this part. If so, they are those of all parts."""
    if folder.is_file() or (any(folder.glob("[!.]*")) and not _holds_a_study(folder)):
        raise InputError(f"{folder} is not empty, and holds no study. Choose a new or an empty folder.")
    adopt_stored_names(study, folder)
    share = part.share_of(study)
    pending, rounds_done, failures = take_stock(share, folder)
    finished = len(share.runs) - len(pending) - len(failures)
    title = study.title + f", {part}" * (part.count > 1)
    _say(
        f"{title}: {counted(len(share.runs), 'run')}, {finished} finished, {len(rounds_done)} to resume.", *study.notes
    )
    cost = estimate(pending, rounds_done, any_must_run=part.count == 1) if pending else None
    if cost:
        failures |= cost.refusals
        _say(f"They need {cost.describe()}.", *(f"{name} cannot run: {why}" for name, why in failures.items()))
        cost.check_disk(folder)
    if dry_run:
        return failures, False
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as running:
        with bookkeeping(folder):
            part.check_free(folder)
            running.enter_context(part.lock(folder))
            _record(study, share, folder, failures)
        queue = {
            name: _request(config, run_folder(folder, name), name in rounds_done)
            for name, config in pending.items()
            if name not in failures
        }
        while cost and queue:
            threads = max(config.threads for config in pending.values())
            failures |= _work_through(queue, cost, threads, nodes, folder / part.log_file)
        with bookkeeping(folder):
            of_all = _record(study, share, folder, failures)
            running.close()
            has_ended = part.count == 1 or (
                not any(live_parts(folder)) and take_stock(study, folder)[0].keys() <= of_all.keys()
            )
    return (of_all if has_ended else failures), has_ended


def raise_failures(failures: Mapping[str, str]) -> None:
    if failures:
        listed = "\n".join(f"  {name}: {' '.join(why.split())}" for name, why in failures.items())
        raise RunError(f"{len(failures)} of the runs failed. The same command tries them again.\n{listed}")


def _holds_a_study(folder: Path) -> bool:
    """Another program's file may have the same name."""
    return (folder / STUDY_FILE).exists() and {"title", "runs", "failures"} <= read_json(folder / STUDY_FILE).keys()


def _request(config: Config, path: Path, resumes: bool) -> dict[str, Scalar]:
    if resumes:  # with the stored config, which may spell the same run in another way
        return {key: value for key, value in config.to_dict().items() if key in OPERATIONAL_KEYS} | {
            "resume": str(path)
        }
    return with_embedded_topology(config).replace(output_dir=str(path)).to_dict()


def _work_through(
    queue: dict[str, dict[str, Scalar]], cost: StudyCost, threads: int, nodes: int | None, log: Path
) -> dict[str, str]:
    """One Flower start. Takes from `queue` the runs that end, and the one that Flower dies in."""
    names = list(queue)
    libraries = {library for each in queue.values() if "model" in each for library in libraries_for(str(each["model"]))}
    with Display(names, terse=True) as display:
        try:
            with simulation_runtime(sorted(libraries)) as runtime:
                simulate(runtime, list(queue.values()), cost.placement, threads, nodes, display, log)
        except (KeyboardInterrupt, RunError) as error:
            broken = next((outcome for outcome in display.outcomes if not outcome.ended), None)
            if broken and broken.folder:
                mark_if_abandoned(broken.folder, error)
            if isinstance(error, KeyboardInterrupt) or not broken or not display.outcomes[0].folder:
                error.add_note("The same command goes on from here.")
                raise
            broken.errors, broken.ended = [str(error)], True
    ended = {name: outcome for name, outcome in zip(names, display.outcomes, strict=True) if outcome.ended}
    for name in ended:
        del queue[name]
    return {name: outcome.error for name, outcome in ended.items() if outcome.errors}


def _record(study: Study, share: Study, folder: Path, failures: dict[str, str]) -> dict[str, str]:
    """Returns the failures of all parts, in the study's order."""
    before = (
        read_json(folder / STUDY_FILE).get("failures", {}) if share != study and (folder / STUDY_FILE).exists() else {}
    )
    failures = {name: why for name, why in before.items() if name not in share.runs} | failures
    failures = {name: failures[name] for name in study.runs if name in failures}
    names = {name: arm for name, config in study.runs.items() if (arm := study.arm_names.get(identity_of(config)))}
    content = {"title": study.title, "runs": list(study.runs), "failures": failures}
    arms = {"names": names, "baseline": study.baseline} if names else {}
    write_json(folder / STUDY_FILE, content | arms, indent=2)
    return failures


def _say(*lines: str) -> None:
    print(*lines, sep="\n", file=sys.stderr, flush=True)
