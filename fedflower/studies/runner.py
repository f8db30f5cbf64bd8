"""Run a study: skip what is finished, resume what is broken, and go on after a failure."""

import sys
from collections.abc import Mapping
from pathlib import Path

from fedflower.base.errors import InputError, RunError
from fedflower.config import OPERATIONAL_KEYS, Config, Scalar
from fedflower.experiment.graphs import with_embedded_topology
from fedflower.launch.progress import Display
from fedflower.launch.runner import mark_if_abandoned, simulate
from fedflower.launch.superlink import private_superlink
from fedflower.runs.atomic import write_json
from fedflower.runs.folder import LOG_FILE, locked
from fedflower.studies.cost import StudyCost, estimate
from fedflower.studies.grid import Study, identity_of
from fedflower.studies.stock import adopt_stored_names, take_stock
from fedflower.studies.stock import run_folder as run_folder


def run_study(study: Study, folder: Path, nodes: int | None = None, dry_run: bool = False) -> dict[str, str]:
    """Returns why each run that failed did so."""
    if folder.is_file() or (any(folder.glob("[!.]*")) and not (folder / "study.json").exists()):
        raise InputError(f"{folder} is not empty, and holds no study. Choose a new or an empty folder.")
    adopt_stored_names(study, folder)
    pending, rounds_done, failures = take_stock(study, folder)
    finished = len(study.runs) - len(pending) - len(failures)
    _say(f"{study.title}: {len(study.runs)} runs, {finished} finished, {len(rounds_done)} to resume.", *study.notes)
    cost = estimate(pending, rounds_done) if pending else None
    if cost:
        failures |= cost.refusals
        _say(f"They need {cost.describe()}.", *(f"{name} cannot run: {why}" for name, why in failures.items()))
        cost.check_disk(folder)
    if dry_run:
        return failures
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        _record(study, folder, failures)
        queue = {
            name: _request(config, run_folder(folder, name), name in rounds_done)
            for name, config in pending.items()
            if name not in failures
        }
        while cost and queue:
            failures |= _work_through(queue, cost, max(c.threads for c in pending.values()), nodes, folder)
        _record(study, folder, failures)
    return failures


def raise_failures(failures: Mapping[str, str]) -> None:
    if failures:
        listed = "\n".join(f"  {name}: {' '.join(why.split())}" for name, why in failures.items())
        raise RunError(f"{len(failures)} of the runs failed. The same command tries them again.\n{listed}")


def _request(config: Config, path: Path, resumes: bool) -> dict[str, Scalar]:
    if resumes:  # with the stored config, which may spell the same run in another way
        return {key: value for key, value in config.to_dict().items() if key in OPERATIONAL_KEYS} | {
            "resume": str(path)
        }
    return with_embedded_topology(config).replace(output_dir=str(path)).to_dict()


def _work_through(
    queue: dict[str, dict[str, Scalar]], cost: StudyCost, threads: int, nodes: int | None, folder: Path
) -> dict[str, str]:
    """One Flower start. Takes from `queue` the runs that end, and the one that Flower dies in."""
    names = list(queue)
    with Display(names, terse=True) as display:
        try:
            with private_superlink() as connection:
                simulate(connection, list(queue.values()), cost.placement, threads, nodes, display, folder / LOG_FILE)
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


def _record(study: Study, folder: Path, failures: dict[str, str]) -> None:
    names = {name: arm for name, config in study.runs.items() if (arm := study.arm_names.get(identity_of(config)))}
    content = {"title": study.title, "runs": list(study.runs), "failures": failures}
    arms = {"names": names, "baseline": study.baseline} if names else {}
    write_json(folder / "study.json", content | arms, indent=2)


def _say(*lines: str) -> None:
    print(*lines, sep="\n", file=sys.stderr, flush=True)
