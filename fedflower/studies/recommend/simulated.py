"""The host that simulates the sites on this machine."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import load_dataset
from fedflower.data.owners import with_partition
from fedflower.data.readers import find_origin
from fedflower.experiment import planning
from fedflower.experiment.choices import as_the_model_sees, settle
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.preparation import Experiment
from fedflower.launch.preflight import local_inputs
from fedflower.launch.progress import Display, RunOutcome
from fedflower.launch.session import Session
from fedflower.report.recommendation import SEARCH_FOLDER
from fedflower.runs.atomic import write_json
from fedflower.runs.folder import LOG_FILE
from fedflower.runs.reader import Run, read_json
from fedflower.studies.recommend.hosts import Host
from fedflower.training.image_speed import TRAINING_FACTOR

_DEFAULT_CLIENTS = 12


class Simulation(Host):
    """A `session` that is given serves all runs. Otherwise one starts whenever a model needs other workers."""

    least_run_seconds = 1.0

    def __init__(
        self, folder: Path, nodes: int | None = None, quiet: bool = False, session: Session | None = None
    ) -> None:
        super().__init__(folder, quiet)
        self._nodes, self._session, self._is_lent = nodes, session, session is not None
        self._placement: planning.Placement | None = None
        # They are stored, so that a command that goes on spends its budget as the first one did.
        self._speeds_file = folder / SEARCH_FOLDER / "speeds.json"
        self._speeds = read_json(self._speeds_file) if self._speeds_file.exists() else {}

    def inputs(self, config: Config) -> Inputs:
        """Data that names its owners has its own split, and its own number of clients."""
        reading = with_partition(as_the_model_sees(config))
        if reading.partition != "natural" and not reading.partition.endswith(".json"):
            if config.is_auto("partition"):
                _refuse_what_may_be_sites(reading)
            if config.is_auto("num-clients"):
                config = config.replace(num_clients=min(_DEFAULT_CLIENTS, settle(config).num_clients))
        return local_inputs(config)

    def class_counts(self, inputs: Inputs) -> Sequence[int]:
        assert inputs.dataset is not None
        return list(np.bincount(inputs.dataset.train.labels[np.concatenate(inputs.rows)]))

    def identity(self, inputs: Inputs) -> dict[str, Any]:
        assert inputs.dataset is not None
        return {"the images": inputs.dataset.fingerprint}

    def make_room_for(self, experiment: Experiment) -> None:
        planning.check_disk(experiment, self.folder)
        before, self._placement = self._placement, planning.place(experiment)
        if not (self._is_lent or (before and before.workers == self._placement.workers)):
            self.close()
            session = Session(self._placement, experiment.config.threads, self._nodes, self.folder / LOG_FILE)
            self._session = self.enter_context(session)

    def run_seconds(self, experiment: Experiment, on_the_links: float | None) -> float:
        config = experiment.config
        if config.model not in self._speeds:
            self._speeds[config.model] = asdict(planning.Speed.trial(experiment))
        speed = planning.Speed(**self._speeds[config.model])
        # Timing a large model's steps would itself take long.
        if (forward := speed.seconds_per_feature) and config.train_only != "head":
            speed = planning.Speed(TRAINING_FACTOR * forward, forward, forward)
        elif not config.is_ridge:  # its ridge head has left the features in the cache
            speed = planning.Speed(speed.seconds_per_trained_image, speed.seconds_per_scored_image)
        return self.least_run_seconds + speed.run_seconds(experiment, planning.place(experiment))

    def folder_on_the_server(self, run: Run) -> str:
        return str(run.path)

    def start_run(self, config: Config, path: Path, display: Display) -> RunOutcome:
        write_json(self._speeds_file, self._speeds)
        return self._submit(config.replace(output_dir=str(path)), display)

    def resume_run(self, run: Run, rounds: int, display: Display) -> RunOutcome:
        assert self._session is not None
        return self._session.run({"resume": str(run.path), "resume-rounds": rounds}, display)

    def _submit(self, config: Config, display: Display) -> RunOutcome:
        assert self._session is not None
        return self._session.run(config.to_dict(), display)


def _refuse_what_may_be_sites(config: Config) -> None:
    """Sites that share no class look like classes with subfolders, and the answer would be about neither."""
    if not find_origin(config).class_folders or "groups" in load_dataset(config).reading.taken:
        return
    try:
        as_sites = load_dataset(config.replace(partition="natural"))
    except InputError:
        return
    if len(as_sites.train) > len(load_dataset(config).train) / 2:
        raise InputError(
            f"In {config.dataset}, folders such as {as_sites.owner_names[0]!r} may be sites that share no class, or "
            "classes with subfolders. Set partition = natural for sites, or partition = dirichlet for classes."
        )
