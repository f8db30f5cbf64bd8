"""Measure and plot how far twin runs drift apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch.nn import functional

from fedflower.analysis.output import write_csv, write_png
from fedflower.data import load_dataset
from fedflower.data.batches import to_tensor
from fedflower.models.stored import load_model, preprocessor
from fedflower.models.weights import read_state
from fedflower.runs.folder import kept_model_file
from fedflower.runs.reader import Run
from fedflower.strategies import sample_size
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
    is_gossip = config.strategy == "gossip"

    def mean_distance(clients: Sequence[int | None]) -> np.ndarray:
        found = [[_distance(original, twin, number, c) for twin in twins for c in clients] for number in rounds]
        return np.nanmean(found, axis=1)

    losses = _probe_losses(original)
    # First the mean over twins, then the worst probe: the order of the definition of uniform stability.
    changes = np.mean([np.abs(_probe_losses(twin) - losses) for twin in twins], axis=0)
    sampled = sample_size(config.num_clients, config.fraction_train, config.clients_per_round)
    return Drift(
        f"Gossip {Path(config.topology).name}" if is_gossip else f"FedAvg-{sampled}",
        config.strategy,
        rounds,
        mean_distance([None]),
        mean_distance(config.kept_clients if is_gossip else [None]),
        changes.max(axis=1),
        changes.mean(axis=1),
    )


def write_stability_table(drifts: Sequence[Drift], file: Path) -> None:
    rows = (
        [found.label, *row]
        for found in drifts
        for row in zip(found.rounds, *(getattr(found, name).tolist() for name in _MEASURES), strict=True)
    )
    write_csv(file, ["setting", "round", *_MEASURES], rows)


def draw_stability(drifts: Sequence[Drift], file: Path) -> None:
    titles = {"fedavg": "By participation", "gossip": "By topology"}
    strategies = [strategy for strategy in titles if any(found.strategy == strategy for found in drifts)]
    measures = ["client_distance", "largest_loss_change"]
    figure = Figure(figsize=(4.8 * len(strategies), 7), layout="constrained")
    grid = figure.subplots(len(measures), len(strategies), sharex=True, sharey="row", squeeze=False)
    for row, measure in zip(grid, measures, strict=True):
        row[0].set_ylabel(_MEASURES[measure])
        for axes, strategy in zip(row, strategies, strict=True):
            for found in drifts:
                if found.strategy == strategy:
                    axes.plot(found.rounds, getattr(found, measure), marker="o", markersize=3, label=found.label)
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].set_ylim(bottom=0)
    for top, bottom, strategy in zip(grid[0], grid[-1], strategies, strict=True):
        top.set_title(titles[strategy])
        bottom.set_xlabel("Round")
        for text in top.legend(frameon=False).get_texts():
            text.set_parse_math(False)
    write_png(file, figure)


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
    test, preprocess = load_dataset(run.config).test, preprocessor(run)
    assert test is not None
    rows = fixed_sample(np.arange(len(test)), PROBE_IMAGES)
    images, labels = to_tensor(test.images[rows], "cpu"), torch.from_numpy(np.array(test.labels[rows]))
    losses = []
    for server_round in run.config.kept_rounds:
        model = load_model(run, kept_model_file(run.path, server_round))
        logits = torch.cat([model(preprocess.test(batch).contiguous()) for batch in images.split(50)])
        losses.append(functional.cross_entropy(logits, labels, reduction="none").numpy())
    return np.array(losses)
