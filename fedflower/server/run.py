"""Carry out one run, new or resumed, from its settings to its report."""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from fedflower.base.errors import InputError, RunError
from fedflower.base.plugins import loaded_hash
from fedflower.config import Config
from fedflower.data.cache import folder_of
from fedflower.experiment.graphs import match_graph_to_names, topology_of
from fedflower.experiment.inputs import POOLING_NEEDS_ALL_IMAGES, Inputs
from fedflower.experiment.planning import check_disk
from fedflower.experiment.preparation import Experiment
from fedflower.privacy.refusals import check_classes, check_copies
from fedflower.privacy.wording import shortfalls
from fedflower.protocol.events import FolderChosen, emit, note
from fedflower.protocol.messages import Job, settings_for_nodes
from fedflower.protocol.nodes import plugins_on_nodes
from fedflower.runs.checkpoint import Checkpoint, checkpoint_folder, damaged
from fedflower.runs.folder import (
    LOCK_FILE,
    check_unused,
    cut_metrics,
    locked,
    new_folder,
    room_for_the_status,
    set_status,
    write_config,
)
from fedflower.runs.plugin_hashes import changed_plugins, plugin_hashes
from fedflower.runs.reader import Run, load_run
from fedflower.runs.resuming import plan_resumption
from fedflower.server.blind.choice import keys_for_the_job, why_open
from fedflower.server.blind.rounds import hidden_strategy
from fedflower.server.budget import Budget, dealt_rows
from fedflower.server.cohort_choice import settle_cohort_size
from fedflower.server.final_novelty import write_final_novelty
from fedflower.server.head_start import HeadStart
from fedflower.server.hosted_fleet import HostedFleet, HostError
from fedflower.server.observers import Recorder, RunContext
from fedflower.server.observers.best_model import BestModel, best_copy
from fedflower.server.observers.recorder import check_observers
from fedflower.server.residence import ModelsLost
from fedflower.server.residence_choice import settle_residence
from fedflower.server.roster import Roster
from fedflower.server.run_folder import reopen, write_new_run
from fedflower.server.scoring_place import let_workers_score, on_the_servers_gpu
from fedflower.server.summaries import conclude, explain_stop, introduce
from fedflower.strategies import DamagedStoreError, QuorumError, RoundStrategy, Turn, from_record, to_record
from fedflower.training.device import set_up_process

Work = Callable[[Grid, Path, Experiment, Roster, Checkpoint], list[str]]


def run_on_grid(grid: Grid, settings: Mapping[str, Any], work: Work | None = None) -> list[str]:
    """`work` takes the place of training in a new run."""
    if settings.get("resume"):
        with locked(load_run(settings["resume"]).path):
            return _resume(grid, settings)
    inputs = Inputs.load(Config.parse(settings))
    check_classes(inputs.config, inputs.classes)
    set_up_process(inputs.config, threads=1)  # the cores belong to the workers
    experiment = Experiment.prepare(inputs, inputs.classes) if inputs.classes else None
    folder = new_folder(inputs.config)
    with locked(folder):
        check_unused(folder)
        emit(FolderChosen(folder=folder))
        roster = Roster(inputs, folder / LOCK_FILE, inputs.classes, {})
        with _assembled(roster, grid):
            if inputs.config.traits.pools_data and any(roster.fingerprints.values()):
                raise InputError(POOLING_NEEDS_ALL_IMAGES)
            check_copies(inputs.config, list(dealt_rows(inputs, roster).values()))
            roster.why_open = why_open(inputs.config, roster)
            roster.is_blind, inputs = not roster.why_open, _matched_to_devices(inputs, roster)
            experiment = replace(experiment or Experiment.prepare(inputs, roster.classes), inputs=inputs)
            check_disk(experiment, folder, simulated=roster.simulation is not None)
            return (work or _train)(grid, folder, experiment, roster, write_new_run(folder, experiment, roster))


def _resume(grid: Grid, settings: Mapping[str, Any]) -> list[str]:
    resumption = plan_resumption(settings)
    run, checkpoint = resumption.run, resumption.checkpoint
    emit(FolderChosen(folder=run.path))
    if resumption.is_complete:
        early = run.info.get("ended_early")
        return [f"All {checkpoint.round} rounds were already finished.", *([early["reason"]] if early else [])]
    resumption.check_code(loaded_hash)
    set_up_process(resumption.config, threads=1)
    experiment = reopen(resumption)
    roster = Roster(experiment.inputs, run.path / LOCK_FILE, experiment.classes, checkpoint.device_fingerprints)
    with _assembled(roster, grid):
        resumption.check_place(simulated=roster.simulation is not None)
        return _train(grid, run.path, experiment, roster, checkpoint)


@contextmanager
def _assembled(roster: Roster, grid: Grid) -> Iterator[None]:
    """After an interrupt there is no time to dismiss the devices. Their trainers then end when idle."""
    try:
        roster.assemble(grid)
        yield
    except Exception:
        roster.dismiss()
        raise
    roster.dismiss()


def _matched_to_devices(inputs: Inputs, roster: Roster) -> Inputs:
    """A graph with named nodes follows the devices' names, where they have any of their own."""
    names = list(roster.names.values())
    if inputs.topology is None or all(name == f"device-{client}" for client, name in enumerate(names)):
        return inputs
    config = match_graph_to_names(inputs.config, names)
    return inputs if config == inputs.config else replace(inputs, config=config, topology=topology_of(config))


def _train(grid: Grid, folder: Path, experiment: Experiment, roster: Roster, checkpoint: Checkpoint) -> list[str]:
    """A lost worker takes its resident models with it, so the run goes back, but only once to each checkpoint."""
    repeated = None
    while True:
        try:
            return _train_from(grid, folder, experiment, roster, checkpoint, repeated)
        except ModelsLost:
            repeated = (checkpoint := Checkpoint.read(folder)).round
            note(f"A worker was lost with its clients' models, so the run goes back to round {repeated + 1}.")


def _train_from(
    grid: Grid, folder: Path, experiment: Experiment, roster: Roster, checkpoint: Checkpoint, repeated: int | None
) -> list[str]:
    config, began = experiment.config, time.perf_counter()
    experiment = on_the_servers_gpu(experiment, roster)
    fleet = HostedFleet(experiment, roster, folder, checkpoint)
    strategy = hidden_strategy(fleet) if roster.is_blind else experiment.build_strategy(fleet)
    try:
        if checkpoint.strategy:
            arrays = strategy.restore(checkpoint.strategy, experiment.layout)
        else:
            arrays = to_record(experiment.first_model)
    except DamagedStoreError as error:
        raise damaged(str(error)) from None
    for client, server_round in checkpoint.state_rounds.items() if roster.simulation else ():
        fleet.states.load(client, server_round)
    check_observers(checkpoint)
    best_round = checkpoint.observers.get(BestModel.stored_as, {}).get("round")
    if best_round and not best_copy(folder, best_round).is_file():
        raise damaged(f"{best_copy(folder, best_round)} is missing")
    if config.fits_ridge:
        strategy.loop.head_start = HeadStart(strategy, fleet, folder)
    if config.dp_level != "none":
        fleet.budget = _budget(load_run(folder), fleet, strategy, checkpoint)

    # All is verified: only from here on does a stored run change.
    try:
        with room_for_the_status(folder):
            if checkpoint.strategy:
                fleet.store.prune()
            set_status(folder, "running", **_code_changes(load_run(folder), checkpoint), **_facts(fleet, folder))
            write_config(folder, config)
            cut_metrics(folder, checkpoint.round)
            introduce(experiment, roster, checkpoint)
            job = job_of(load_run(folder), fleet, strategy)
            settle_cohort_size(grid, fleet, job, folder, checkpoint.round)
            settle_residence(grid, strategy, fleet, job)
            set_status(folder, "running", resident=fleet.is_resident)
            let_workers_score(grid, fleet, job)
            run = RunContext(folder, experiment, job, fleet, checkpoint.round + 1)
            early = _rounds(grid, run, strategy, arrays, checkpoint)
            write_final_novelty(experiment, roster, folder)
        set_status(folder, "finished", **_facts(fleet, folder), **early)
    except BaseException as error:
        if isinstance(error, ModelsLost) and Checkpoint.read(folder).round != repeated:
            raise
        status, message = explain_stop(error, folder)
        with suppress(OSError):
            fleet.store.discard_unfinished()
            set_status(folder, status, message, **_facts(fleet, folder))
        if isinstance(error, QuorumError | OSError | HostError | MemoryError):
            raise RunError(message) from None
        raise
    if not config.keep_checkpoint:
        shutil.rmtree(checkpoint_folder(folder))
    return conclude(load_run(folder), time.perf_counter() - began, resumed_after=checkpoint.round)


def _rounds(
    grid: Grid, run: RunContext, strategy: RoundStrategy, arrays: ArrayRecord, checkpoint: Checkpoint
) -> dict[str, Any]:
    """Returns what run.json says of an early end."""
    config, job = run.experiment.config, ConfigRecord({"job": run.job.model_dump_json()})
    numbers, timeout = range(run.first_round, config.num_server_rounds + 1), config.round_timeout or None
    results = strategy.loop.rounds(run.fleet.windowed(grid), arrays, numbers, timeout, job, job)
    last, model = checkpoint.round, from_record(arrays)
    with closing(Recorder(run, checkpoint, strategy.snapshot)) as recorder:
        run.fleet.on_model = recorder.on_client_model
        while not (reason := recorder.reason_to_end(last)) and (result := next(results, None)):
            recorder.record(result)
            last, model = result.number, result.model
        run.export(model, last, run.folder / "model.safetensors")
    return {"ended_early": {"round": last, "reason": reason}} if reason else {}


def _budget(run: Run, fleet: HostedFleet, strategy: RoundStrategy, checkpoint: Checkpoint) -> Budget:
    budget = Budget(fleet.experiment.inputs, fleet.roster, strategy, run.path, is_new="privacy" not in run.info)
    for text in shortfalls(budget.summary()).values():
        note(text)
    if not budget.allows(checkpoint.round + 1):
        if run.status == "finished" or not checkpoint.round:
            raise InputError(f"{run.path} has spent its privacy budget. {budget.why_it_ends}")
        budget.last_round = checkpoint.round
    return budget


def _facts(fleet: HostedFleet, folder: Path) -> dict[str, Any]:
    """The facts for run.json. A device that joins late brings its name, and one that is away keeps it."""
    stored = load_run(folder).info.get("client_names") or [""] * fleet.num_clients
    names = [
        before if before and now in ("", f"device-{client}") else now
        for client, (now, before) in enumerate(zip(fleet.names, stored, strict=True))
    ]
    privacy = {"privacy": fleet.budget.summary()} if fleet.budget else {}
    return privacy | ({"client_names": names} if any(names) else {})


def _code_changes(run: Run, checkpoint: Checkpoint) -> dict[str, Any]:
    if not (changed := changed_plugins(run, loaded_hash)):
        return {}
    earlier = [{"plugin": spec, "hash": run.info["plugins"][spec], "until_round": checkpoint.round} for spec in changed]
    history = run.info.get("earlier_plugins", []) + (earlier if checkpoint.round else [])
    return {"plugins": plugin_hashes(run.config, loaded_hash), "earlier_plugins": history}


def job_of(run: Run, fleet: HostedFleet, strategy: RoundStrategy) -> Job:
    has_own_turn, on_nodes = strategy.client_turn is not Turn, plugins_on_nodes(run.config)
    experiment, dataset = fleet.experiment, fleet.experiment.inputs.dataset
    return Job(
        settings=settings_for_nodes(experiment.inputs.data_config),
        run_id=run.info["id"],
        server_has_test=run.info["data"] is not None,
        traits=strategy.traits(),
        has_own_turn=has_own_turn,
        layout=experiment.layout,
        plugin_hashes={} if experiment.config.accept_changed_code else {spec: loaded_hash(spec) for spec in on_nodes},
        frozen_checksum=fleet.frozen.checksum,
        count_epsilon=run.info.get("count_epsilon", 0),
        fingerprint=dataset.fingerprint if dataset else "",
        cache_entry=str(folder_of(dataset)) if dataset and run.info["simulated"] else "",
        **run.info["normalization"],
        **(keys_for_the_job(fleet.roster, run.path) if fleet.roster.is_blind else {}),
        **{key: run.info[key] for key in ("classes", "image_size", "input_size", "fast_path")},
    )
