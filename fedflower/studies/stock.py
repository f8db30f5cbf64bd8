"""What a study's folder already holds. Nothing here changes a file."""

from collections.abc import Mapping
from pathlib import Path

from fedflower.base.errors import InputError
from fedflower.config import KEYS, Config, Role, Scalar
from fedflower.experiment.graphs import with_stored_graph
from fedflower.report.digest import has_diverged
from fedflower.runs.checkpoint import Checkpoint
from fedflower.runs.plugin_hashes import changed_plugins
from fedflower.runs.reader import Run, load_run
from fedflower.studies.run_configs import identity_of


def run_folder(study_folder: Path, name: str) -> Path:
    return study_folder / "runs" / name


def adopt_stored_names(runs: dict[str, Config], folder: Path) -> None:
    """A run that the folder holds under another name, as after an axis was added, is not trained again."""
    strangers: dict[tuple[Scalar, ...], list[Run]] = {}
    for file in sorted(folder.glob("runs/*/run.json")):
        if file.parent.name not in runs:
            stored = load_run(file.parent)
            strangers.setdefault(_rough_identity(stored.config, stored), []).append(stored)
    for name, config in list(runs.items()) if strangers else ():
        del runs[name]
        if not (run_folder(folder, name) / "run.json").exists():
            alike = (run for run in strangers.get(_rough_identity(config), ()) if not _differences(run, config))
            name = next((run.path.name for run in alike), name)
        runs[name] = config


def take_stock(runs: Mapping[str, Config], folder: Path) -> tuple[dict[str, Config], dict[str, int], dict[str, str]]:
    """The runs that are left to do, the rounds done by those that resume, and why others cannot."""
    pending, rounds_done, failures, outdated = {}, {}, {}, {}
    for name, config in runs.items():
        path = run_folder(folder, name)
        if not (path / "run.json").exists():
            pending[name] = config
            continue
        stored = load_run(path)
        if difference := _differences(stored, config):
            raise InputError(
                f"{path} was run with {difference}. Nothing was changed. To go on with it, give its own values with "
                "--set, as you must where a default has changed since. Otherwise choose another --out."
            )
        if not config.accept_changed_code and (changed := changed_plugins(stored)):
            outdated[name] = changed
        if stored.status != "finished" and not has_diverged(stored):
            try:
                rounds_done[name], pending[name] = Checkpoint.read(path).round, config
            except InputError as error:
                failures[name] = str(error)
    if outdated:
        code = " and ".join(dict.fromkeys(spec for specs in outdated.values() for spec in specs))
        raise InputError(
            f"The code of {code} has changed since {len(outdated)} of these runs were trained, so their numbers are "
            f"out of date: {', '.join(outdated):.2000}.\nNothing was changed. To train them again, delete those "
            f"folders in {folder / 'runs'}, or choose another --out. If the edit changes no result, add "
            "--set accept-changed-code=true."
        )
    return pending, rounds_done, failures


def _rough_identity(config: Config, stored: Run | None = None) -> tuple[Scalar, ...]:
    settings = config.deciding_settings(stored.traits if stored else None)
    return tuple(value for key, value in settings.items() if key != "topology-data")


def _differences(stored: Run, config: Config) -> str:
    config = with_stored_graph(config, stored.config)
    trains_alike = identity_of(stored.config, stored.traits) == identity_of(config)
    before, now, unread = stored.config.to_dict(), config.to_dict(), config.unread_keys()
    found = []
    for name, key in KEYS.items():
        matters = key.role is Role.RECORD or (not trains_alike and key.role.changes_result and name not in unread)
        if matters and before[name] != now[name]:
            found.append(f"{name} = {before[name]!r:.80}, not {now[name]!r:.80}")
    return "; ".join(found)
