"""At a run's end, learns from the server's images what its last and best models take for familiar."""

from pathlib import Path

import numpy as np

from fedflower.base import machine
from fedflower.data.batches import Preprocessor
from fedflower.experiment.preparation import Experiment
from fedflower.experiment.worker import Worker
from fedflower.models.network import Network
from fedflower.models.weights import read_state
from fedflower.protocol.events import note
from fedflower.ridge.novelty import FEWEST_SCORES, Novelty, histogram, left_out_scores, threshold_from
from fedflower.ridge.solving import Solver
from fedflower.ridge.sums import MOST_BYTES, Sums, sums_bytes
from fedflower.runs.novelty_file import FROZEN_FILE, prune_novelty, read_novelty, write_novelty
from fedflower.runs.scores import BEST_FILE
from fedflower.server.roster import Roster
from fedflower.training.features import Features
from fedflower.training.scoring import fixed_sample

_MOST_IMAGES = 1000


def write_final_novelty(experiment: Experiment, roster: Roster, folder: Path) -> None:
    try:
        _write(experiment, roster, folder)
    except (RuntimeError, ValueError) as error:  # the training is done and stored, whatever a model does here
        note(f"predict will not be able to mark unknown photos ({error}).")


def _write(experiment: Experiment, roster: Roster, folder: Path) -> None:
    """A backbone that has trained knows its own images too well, so it needs validation images for the threshold."""
    config, inputs, network = experiment.config, experiment.inputs, experiment.network
    is_private, has_own_data = config.dp_level != "none", any(roster.fingerprints.values())
    if not inputs.dataset or is_private or has_own_data or (folder / FROZEN_FILE).exists():
        return
    split, classes, is_frozen = inputs.dataset.train, len(experiment.classes), config.train_only == "head"
    rows = fixed_sample(np.unique(np.concatenate(inputs.rows)), _MOST_IMAGES)
    validation = fixed_sample(np.concatenate([rows[:0], *inputs.validation]), _MOST_IMAGES)
    if not (is_frozen or len(validation) >= FEWEST_SCORES):
        return
    if not network.linear_head or sums_bytes(network.linear_head.width, classes) > MOST_BYTES:
        return

    def fitted(of_training: np.ndarray, of_validation: np.ndarray) -> Novelty | None:
        solver = Solver(Sums.of(of_training, split.labels[rows], np.ones(classes)))
        histograms = [histogram(Novelty.of(solver).scores(of_validation))]
        if is_frozen:
            groups = split.groups_or_pictures[rows]
            histograms.append(
                histogram(left_out_scores(solver, of_training, split.labels[rows], np.ones(len(rows)), groups))
            )
        return None if (threshold := threshold_from(*histograms)) is None else Novelty.of(solver, threshold)

    threads = machine.cores() if network.device.type == "cpu" else 1
    if is_frozen:
        network.load(experiment.first_model)
        features = Worker(config, network, inputs.dataset, *inputs.normalization).features_of_the_backbone()
        if novelty := fitted(features.of(split, rows, threads), features.of(split, validation, threads)):
            write_novelty(folder, novelty)
        return
    files = [file for file in (folder / "model.safetensors", folder / BEST_FILE) if file.exists()]
    prune_novelty(folder, files)
    for file in (file for file in files if not read_novelty(file)):
        architecture = network.architecture
        stock = Network(architecture.with_state(read_state(file)), architecture, False, network.device)
        features = Features(stock, Preprocessor(*inputs.normalization, architecture.input_size, "none"), None)
        if novelty := fitted(features.computed(split, rows, threads), features.computed(split, validation, threads)):
            write_novelty(folder, novelty, file)
