"""Where the server's model is scored. A GPU that has a worker needs no second process with a CUDA context."""

from dataclasses import replace
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from flwr.serverapp import Grid

from fedflower.data import Split
from fedflower.experiment.preparation import Experiment
from fedflower.protocol.messages import Job
from fedflower.server.hosted_fleet import HostedFleet
from fedflower.server.roster import Roster
from fedflower.strategies import to_record
from fedflower.training.device import scoring_device
from fedflower.training.trainer import network_for


def on_the_servers_gpu(experiment: Experiment, roster: Roster) -> Experiment:
    """Unchanged where there is none, where workers score, or where the server has no images."""
    config, architecture = experiment.config, experiment.network.architecture
    if _workers_score(experiment, roster) or not experiment.inputs.dataset or scoring_device(config).type == "cpu":
        return experiment
    module = architecture.with_state(experiment.initial_state)
    network = network_for(config, module, architecture, experiment.network.fast, scoring_device(config))
    if experiment.frozen:
        network.hold_back_frozen()
    return replace(experiment, network=network)


def let_workers_score(grid: Grid, fleet: HostedFleet, job: Job) -> None:
    """Workers that have GPUs do the scoring. They are idle between two rounds anyway."""
    network, dataset = fleet.experiment.network, fleet.experiment.inputs.dataset
    if not dataset or not _workers_score(fleet.experiment, fleet.roster):
        return

    def classify(split: Split, rows: np.ndarray) -> tuple[float, np.ndarray]:
        question = ConfigRecord({"job": job.model_dump_json(), "fingerprint": dataset.fingerprint})
        question["classify"] = "test" if split is dataset.test else "train"
        question["rows"] = rows.astype("<i8").tobytes()
        content = RecordDict({"config": question, "arrays": to_record(network.arrays())})
        answer = fleet.ask_a_worker(grid, content, "scoring the model")
        return cast(float, answer["loss-sum"]), np.frombuffer(cast(bytes, answer["classes"]), "<i8").copy()

    network.classify_elsewhere = classify


def _workers_score(experiment: Experiment, roster: Roster) -> bool:
    return bool(roster.simulation and roster.simulation.gpu_ids and experiment.config.device != "cpu")
