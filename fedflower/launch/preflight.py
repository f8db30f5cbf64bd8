"""Check a run on this machine before Ray starts."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedflower.base.errors import InputError
from fedflower.config import DEVICE_DATA, Config
from fedflower.experiment.inputs import Inputs
from fedflower.privacy.refusals import check_copies
from fedflower.runs.folder import check_unused, locked
from fedflower.runs.resuming import plan_resumption

if TYPE_CHECKING:
    from fedflower.experiment.preparation import Experiment


def local_inputs(config: Config) -> Inputs:
    if config.dataset == DEVICE_DATA:
        raise InputError(f"dataset = {DEVICE_DATA} needs real devices. Add --superlink NAME, or name a data set.")
    inputs = Inputs.load(config)
    check_copies(inputs.config, inputs.training_rows)
    return inputs


def check_run(settings: Config | Mapping[str, Any]) -> "Experiment":
    """Build all that the server will build. What needs no torch comes first, so that most errors are instant."""
    if not isinstance(settings, Config) and settings.get("resume"):
        resumption = plan_resumption(settings)
        resumption.check_code()
        resumption.check_place(simulated=True)
        with locked(resumption.run.path):
            from fedflower.server.run_folder import reopen

            return reopen(resumption)
    config = settings if isinstance(settings, Config) else Config.parse(settings)
    folder = Path(config.output_dir or "runs").expanduser().resolve()
    if config.output_dir:
        check_unused(folder)
    inputs = local_inputs(config)

    from fedflower.experiment.planning import check_disk
    from fedflower.experiment.preparation import Experiment

    experiment = Experiment.prepare(inputs, inputs.classes)
    check_disk(experiment, folder)
    return experiment
