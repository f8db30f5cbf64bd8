"""Carry out one run, new or resumed, from its settings to its report."""

import shutil
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch
from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedflower.base.errors import RunError
from fedflower.config import Config
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.planning import check_disk
from fedflower.experiment.preparation import Experiment
from fedflower.protocol.events import FolderChosen, emit
from fedflower.protocol.messages import Job, settings_for_nodes
from fedflower.runs.checkpoint import Checkpoint, checkpoint_folder, damaged
from fedflower.runs.folder import LOCK_FILE, check_unused, cut_metrics, locked, new_folder, set_status, write_config
from fedflower.runs.reader import Run, load_run
from fedflower.runs.resuming import plan_resumption
from fedflower.server.hosted_fleet import HostedFleet
from fedflower.server.recorder import Recorder
from fedflower.server.roster import Roster
from fedflower.server.run_folder import reopen, write_new_run
from fedflower.server.strategy import build_strategy
from fedflower.server.summaries import conclude, introduce, verdict
from fedflower.strategies import DamagedStoreError, Layout, QuorumError, from_record, to_record
from fedflower.training.device import keep_freed_memory, scoring_device


def run_on_grid(grid: Grid, settings: Mapping[str, Any]) -> list[str]:
    torch.set_num_threads(1)  # the cores belong to the workers
    keep_freed_memory()
    if settings.get("resume"):
        with locked(load_run(settings["resume"]).path):
            return _resume(grid, settings)
    inputs = Inputs.load(Config.parse(settings))
    device = scoring_device(inputs.config).type
    experiment = Experiment.prepare(inputs, inputs.classes, device) if inputs.classes else None
    folder = new_folder(inputs.config)
    with locked(folder):
        check_unused(folder)
        emit(FolderChosen(folder=folder))
        roster = Roster(inputs, folder / LOCK_FILE, inputs.classes, {})
        roster.assemble(grid)
        experiment = experiment or Experiment.prepare(inputs, roster.classes, device)
        check_disk(experiment, folder, simulated=roster.simulation is not None)
        return _train(grid, folder, experiment, roster, write_new_run(folder, experiment, roster))


def _resume(grid: Grid, settings: Mapping[str, Any]) -> list[str]:
    resumption = plan_resumption(settings)
    run, checkpoint = resumption.run, resumption.checkpoint
    emit(FolderChosen(folder=run.path))
    if resumption.is_complete:
        return [f"All {checkpoint.round} rounds were already finished."]
    experiment = reopen(resumption, scoring_device(resumption.config).type)
    roster = Roster(experiment.inputs, run.path / LOCK_FILE, experiment.classes, checkpoint.device_fingerprints)
    roster.assemble(grid)
    resumption.check_place(simulated=roster.simulation is not None)
    return _train(grid, run.path, experiment, roster, checkpoint)


def _train(grid: Grid, folder: Path, experiment: Experiment, roster: Roster, checkpoint: Checkpoint) -> list[str]:
    config, began = experiment.config, time.perf_counter()
    fleet = HostedFleet(experiment, roster, folder, checkpoint.state_rounds)
    strategy = build_strategy(experiment, fleet)
    try:
        if checkpoint.strategy:
            arrays = strategy.restore(checkpoint.strategy, Layout.of(experiment.first_model))
        else:
            arrays = to_record(experiment.first_model)
    except DamagedStoreError as error:
        raise damaged(str(error)) from None
    for client, server_round in checkpoint.state_rounds.items() if roster.simulation else ():
        fleet.states.load(client, server_round)

    # All is verified: only from here on does a stored run change.
    try:
        if checkpoint.strategy:
            fleet.store.prune()
        set_status(folder, "running")
        write_config(folder, config)
        cut_metrics(folder, checkpoint.round)
        job = _job(load_run(folder))
        introduce(experiment, roster, checkpoint)
        message_config = ConfigRecord({"job": job.model_dump_json()})
        with closing(Recorder(folder, job, fleet, strategy, checkpoint)) as recorder:
            fleet.on_model = recorder.on_client_model
            result = strategy.start(
                fleet.windowed(grid),
                arrays,
                config.num_server_rounds,
                config.round_timeout or None,
                message_config,
                message_config,
                first_round=checkpoint.round + 1,
                on_round=recorder.on_round,
            )
            recorder.export(from_record(result.arrays), config.num_server_rounds, folder / "model.safetensors")
        set_status(folder, "finished")
    except BaseException as error:
        status, message = verdict(error, folder)
        with suppress(OSError):
            fleet.store.discard_unfinished()
            set_status(folder, status, message)
        if isinstance(error, QuorumError | OSError):
            raise RunError(message) from None
        raise
    if not config.keep_checkpoint:
        shutil.rmtree(checkpoint_folder(folder))
    return conclude(load_run(folder), time.perf_counter() - began)


def _job(run: Run) -> Job:
    return Job(
        settings=settings_for_nodes(run.config),
        run_id=run.info["id"],
        server_has_test=run.info["data"] is not None,
        **run.info["normalization"],
        **{key: run.info[key] for key in ("classes", "image_size", "input_size", "fast_path")},
    )
