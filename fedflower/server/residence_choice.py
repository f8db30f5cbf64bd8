"""Whether a run's models stay in its workers, and which worker has which clients."""

import os

import numpy as np
from flwr.serverapp import Grid

from fedflower.base import machine
from fedflower.base.text import counted
from fedflower.protocol.events import note
from fedflower.protocol.messages import Job
from fedflower.server.hosted_fleet import HostedFleet
from fedflower.server.residence import Residence
from fedflower.strategies import Gossip, RoundStrategy
from fedflower.strategies.aggregators import Mean

_HOST_SHARE = 0.8


def settle_residence(grid: Grid, strategy: RoundStrategy, fleet: HostedFleet, job: Job) -> None:
    """It changes no result, so each start of a run decides anew."""
    config, simulation, has_gpu = fleet.config, fleet.roster.simulation, fleet.workers_have_gpus
    if config.resident == "off" or (config.resident == "auto" and not (has_gpu and strategy.uses_graph)):
        return
    if not (obstacle := _obstacle(fleet)):
        assert simulation is not None and isinstance(strategy, Gossip)
        residence = Residence(grid, strategy, fleet, job, _borders(fleet, min(simulation.workers, fleet.num_clients)))
        share = min(1.0, (simulation.cluster_gpus if has_gpu else 1) / simulation.workers)
        obstacle = _lack_of_room(residence, share, fleet.experiment.model_bytes, has_gpu)
    if obstacle:
        note(f"The models are stored between rounds: {obstacle}.")
        return
    strategy.loop.residence, fleet.is_resident = residence, True
    note(f"The models stay in {counted(len(residence.homes), 'worker')} between rounds, and checkpoints are timed.")


def _obstacle(fleet: HostedFleet) -> str:
    config, simulation = fleet.config, fleet.roster.simulation
    if not simulation:
        return "each device has only its own client"
    if fleet.roster.is_blind:
        return "each client seals or masks its own"
    if config.strategy != Gossip.name:
        return f"only those of strategy = {Gossip.name} can stay in the workers"
    if config.aggregator != Mean.name or fleet.experiment.is_compressed:
        return "an aggregator or a codec needs them on the host"
    if fleet.experiment.scores_personalised and config.eval_every == 1:
        return "personalised scores need them all in each round"
    if config.round_timeout:
        return "round-timeout would cut off all of a worker's clients at once"
    if not fleet.shares_disk:
        return "they travel in the messages"
    if simulation.workers > 1 and not hasattr(os, "memfd_create"):
        return "workers can share their memory only on Linux"
    return ""


def _borders(fleet: HostedFleet, workers: int) -> list[int]:
    """Stretches of about equal work. Cohorts were sized for equal numbers of clients."""
    config, rows, work = fleet.config, fleet.experiment.inputs.training_rows, np.ones(fleet.num_clients)
    if rows and fleet.cohort_size == 1 and not config.local_steps:
        work = np.array([len(own) + config.batch_size for own in rows])
    middles, borders = np.cumsum(work) - work / 2, [0]
    for worker in range(1, workers):
        border = int(np.searchsorted(middles, work.sum() * worker / workers))
        borders.append(min(max(border, borders[-1] + 1), len(work) - (workers - worker)))
    return [*borders, len(work)]


def _lack_of_room(residence: Residence, device_share: float, model_bytes: int, has_gpu: bool) -> str:
    """A worker holds two rounds of its models. Those of several GPUs meet in the host's memory."""
    needs = [("a worker", 2 * len(home) * model_bytes) for home in residence.homes]
    rooms = residence.rooms(device_share)
    if has_gpu and len(residence.homes) > 1:
        needs.append(("the host", residence.homes[-1].stop * model_bytes))
        rooms.append(int(_HOST_SHARE * machine.available_memory()))
    for (place, needed), room in zip(needs, rooms, strict=True):
        if needed > room:
            return f"{place} would need {machine.in_bytes(needed)} for them, and has {machine.in_bytes(max(0, room))}"
    return ""
