"""How many clients a run's workers train as one batch. It is settled once, and run.json keeps it."""

from pathlib import Path

from flwr.app import ConfigRecord, RecordDict
from flwr.serverapp import Grid

from fedflower.experiment.cohorts import why_one_at_a_time
from fedflower.experiment.planning import largest_cohort
from fedflower.protocol.events import note
from fedflower.protocol.messages import Job
from fedflower.runs.folder import set_status
from fedflower.runs.reader import load_run
from fedflower.server.hosted_fleet import HostedFleet


def settle_cohort_size(grid: Grid, fleet: HostedFleet, job: Job, folder: Path, rounds_done: int) -> None:
    config, simulation = fleet.config, fleet.roster.simulation
    has_gpu = bool(simulation and simulation.gpu_ids and simulation.has_cuda and config.device != "cpu")
    obstacle = why_one_at_a_time(config, fleet.experiment.network, job.traits)
    if (stored := load_run(folder).info.get("cohort_size")) or rounds_done:  # releases before cohorts stored none
        size, reason = stored or 1, obstacle or "the run began so"
    elif not simulation:
        size, reason = 1, "each device has only its own client"
    elif obstacle:
        size, reason = 1, obstacle
    elif config.cohort_size or not has_gpu:
        size, reason = config.cohort_size or 1, f"cohort-size = {config.cohort_size}"
    else:
        size, reason = _ask_a_worker(grid, fleet, job)
        if size == 1 and simulation.workers <= simulation.cluster_gpus < fleet.experiment.cost.clients_at_once:
            reason += ". Each GPU has one worker, and several may be faster: see `workers` and cohort-size = 1"
    fleet.cohort_size = size
    set_status(folder, "running", cohort_size=size)
    if size > 1:
        note(f"Clients train in cohorts of {size}: {reason}.")
    elif config.cohort_size > 1 or (has_gpu and not config.cohort_size):
        note(f"Clients train one at a time: {reason}.")


def _ask_a_worker(grid: Grid, fleet: HostedFleet, job: Job) -> tuple[int, str]:
    simulation = fleet.roster.simulation
    assert simulation is not None
    question = ConfigRecord(
        {
            "job": job.model_dump_json(),
            "clients-per-worker": largest_cohort(fleet.experiment, simulation.workers),
            "gpu-share": min(1.0, simulation.cluster_gpus / simulation.workers),
        }
    )
    what = "the trial of a cohort, which a new run with cohort-size = 1 leaves out,"
    answer = fleet.ask_a_worker(grid, RecordDict({"config": question}), what)
    return int(str(answer["size"])), str(answer["reason"])
