"""Carries out one request of `recommend` or `audit`."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid
from pydantic import BaseModel, ValidationError

from fedflower.base.errors import InputError, RunError
from fedflower.config import DEVICE_DATA, Config
from fedflower.experiment.preparation import Experiment
from fedflower.protocol.events import RunEnded
from fedflower.protocol.survey import ANY_REQUEST, Compare, Describe, Records, RunRecords
from fedflower.runs.checkpoint import Checkpoint
from fedflower.runs.folder import new_folder
from fedflower.runs.scores import SCORES_FILE
from fedflower.server.hosted_fleet import HostError
from fedflower.server.roster import Roster
from fedflower.server.run import run_on_grid
from fedflower.server.survey.asking import Sites
from fedflower.server.survey.auditing import audit
from fedflower.server.survey.comparing import compare
from fedflower.server.survey.describing import describe, devices_online
from fedflower.strategies import QuorumError

_RECORDS = ("config.toml", "metrics.jsonl", SCORES_FILE, "run.json")


def serve_survey(grid: Grid, settings: Mapping[str, Any]) -> RunEnded:
    try:
        request = ANY_REQUEST.validate_json(settings["survey"])
    except ValidationError:
        raise InputError("fedflower fills in the key survey. Leave it out, and use `recommend` or `audit`.") from None
    settings = {key: value for key, value in settings.items() if key != "survey"}
    if isinstance(request, Records):
        return _recorded_run(grid, settings)
    config, found = Config.parse(settings), list[BaseModel]()
    if config.dp_level != "none":
        raise InputError("No noise protects the answers of a survey, so it cannot run privately.")
    if config.dataset == DEVICE_DATA and config.is_auto("num-clients"):
        settings |= devices_online(grid)

    def ask(grid: Grid, folder: Path, experiment: Experiment, roster: Roster, checkpoint: Checkpoint) -> list[str]:
        sites = Sites(grid, folder, experiment, roster, checkpoint, request)
        if isinstance(request, Compare):
            found.append(compare(sites, request))
        else:
            found.append(describe(sites, request) if isinstance(request, Describe) else audit(sites))
        return []

    with tempfile.TemporaryDirectory(prefix="fedflower-") as scratch:
        try:
            run_on_grid(grid, settings | {"output-dir": scratch, "quorum": 1.0}, ask)
        except (QuorumError, HostError) as error:
            raise RunError(f"Every site must answer. {str(error).removeprefix('Round 1: ')}") from None
    return RunEnded(findings=found[0].model_dump_json())


def _recorded_run(grid: Grid, settings: dict[str, Any]) -> RunEnded:
    """A run that has diverged has records too."""
    if not settings.get("resume"):
        settings["output-dir"] = str(new_folder(Config.parse(settings)))
    folder, error = Path(settings.get("resume") or settings["output-dir"]), ""
    try:
        run_on_grid(grid, settings)
    except (InputError, RunError) as expected:
        error = str(expected)
    files = {name: (folder / name).read_text("utf-8") for name in _RECORDS if (folder / name).is_file()}
    return RunEnded(error=error, findings=RunRecords(folder=str(folder), files=files).model_dump_json())
