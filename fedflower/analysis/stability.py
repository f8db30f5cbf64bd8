"""Measure how far twin runs drift apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from fedflower.data import load_dataset, with_stored_range
from fedflower.data.batches import to_tensor
from fedflower.models.stored import load_model, preprocessor
from fedflower.models.weights import read_state
from fedflower.report.drift_drawing import DriftCurves, drift_figure
from fedflower.report.files import csv_bytes, figure_bytes
from fedflower.runs.folder import kept_model_file
from fedflower.runs.outputs import write_outputs
from fedflower.runs.reader import Run
from fedflower.strategies import sample_size, strategy_class
from fedflower.training.scoring import fixed_sample

PROBE_IMAGES = 500
_MEASURES = {
    "distance": "Distance between the models",
    "client_distance": "Mean distance between clients' models",
    "largest_loss_change": "Largest loss change on a probe image",
    "mean_loss_change": "Mean loss change on the probe images",
}


@dataclass(frozen=True)
class Drift:
    """Means over the twins, by round. Under FedAvg the clients share one model, so both distances are the same."""

    label: str
    strategy: str
    rounds: list[int]
    distance: np.ndarray
    client_distance: np.ndarray
    largest_loss_change: np.ndarray
    mean_loss_change: np.ndarray


def drift(original: Run, twins: Sequence[Run]) -> Drift:
    config, rounds = original.config, original.config.kept_rounds
    traits = config.traits

    def mean_distance(clients: Sequence[int | None]) -> np.ndarray:
        found = [[_distance(original, twin, number, c) for twin in twins for c in clients] for number in rounds]
        return np.nanmean(found, axis=1)

    losses = _probe_losses(original)
    # First the mean over twins, then the worst probe: the order of the definition of uniform stability.
    changes = np.mean([np.abs(_probe_losses(twin) - losses) for twin in twins], axis=0)
    sampled = sample_size(config.num_clients, config.fraction_train, config.clients_per_round)
    return Drift(
        f"{traits.label} {Path(config.topology).name}" if traits.uses_graph else f"{traits.label}-{sampled}",
        config.strategy,
        rounds,
        mean_distance([None]),
        mean_distance(config.kept_clients if traits.uses_graph else [None]),
        changes.max(axis=1),
        changes.mean(axis=1),
    )


def write_stability(drifts: Sequence[Drift], folder: Path) -> None:
    files = {"stability.csv": _table(drifts), "stability.png": _picture(drifts)}
    write_outputs(folder, files, ("stability.csv", b"setting,round,distance"))


def _table(drifts: Sequence[Drift]) -> bytes:
    rows = (
        [found.label, *row]
        for found in drifts
        for row in zip(found.rounds, *(getattr(found, name).tolist() for name in _MEASURES), strict=True)
    )
    return csv_bytes(["setting", "round", *_MEASURES], rows)


def _picture(drifts: Sequence[Drift]) -> bytes:
    measures = {_MEASURES[name]: name for name in ("client_distance", "largest_loss_change")}
    columns: dict[str, list[DriftCurves]] = {}
    for found in drifts:
        title = "By topology" if strategy_class(found.strategy).uses_graph else "By participation"
        values = {label: getattr(found, name) for label, name in measures.items()}
        columns.setdefault(title, []).append(DriftCurves(found.label, found.rounds, values))
    return figure_bytes(drift_figure(columns))


def _distance(first: Run, second: Run, server_round: int, client: int | None) -> float:
    """NaN for a client that missed the round."""
    files = [kept_model_file(run.path, server_round, client) for run in (first, second)]
    if client is not None and not all(file.exists() for file in files):
        return math.nan
    one, other = map(read_state, files)
    squares = (float((one[key].double() - other[key]).square().sum()) for key in one if one[key].is_floating_point())
    return math.sqrt(sum(squares))


@torch.no_grad()
def _probe_losses(run: Run) -> np.ndarray:
    """Rounds by probe images."""
    test, preprocess = load_dataset(with_stored_range(run.config, run.info)).test, preprocessor(run)
    assert test is not None
    rows = fixed_sample(np.arange(len(test)), PROBE_IMAGES)
    images, labels = to_tensor(test.images[rows], "cpu"), torch.from_numpy(np.array(test.labels[rows]))
    losses = []
    for server_round in run.config.kept_rounds:
        model = load_model(run, kept_model_file(run.path, server_round))
        logits = torch.cat([model(preprocess.test(batch).contiguous()) for batch in images.split(50)])
        losses.append(functional.cross_entropy(logits, labels, reduction="none").numpy())
    return np.array(losses)
