"""The best model that a site can get without the others. It never leaves the site."""

import math
from collections.abc import Iterator

import numpy as np

from fedflower.client.site_images import SiteImages
from fedflower.experiment.worker import Task, Worker
from fedflower.protocol.survey import Compare
from fedflower.ridge.solving import Solver
from fedflower.ridge.sums import Sums, balancing_weights
from fedflower.runs.tally import is_imbalanced
from fedflower.strategies import Model, starting_model
from fedflower.training.ridge_head import with_head
from fedflower.training.scoring import tally

_EVALUATIONS = 6


def alone_model(images: SiteImages, request: Compare) -> Model | None:
    """Its own validation images choose. Without any, it is the last model at the first rate that stays finite."""
    if not len(images.rows):
        return None
    worker, config = images.worker, images.job.config
    counts = np.bincount(images.split.labels[images.rows], minlength=len(images.job.classes))
    balances = config.loss == "balanced" or (request.is_balanced and is_imbalanced(counts))
    first = starting_model(images.visit.content, images.visit.slot)
    if config.fits_ridge:
        first = with_head(worker.network, first, _own_head(images, balancing_weights(counts) if balances else None))
    if not request.rates:
        return first

    validation = worker.data(images.split, images.validation_rows)

    def merit(model: Model) -> tuple[float, float]:
        worker.network.load(model)
        scored = tally(worker.network, validation)
        return scored.capped_balanced_accuracy if request.is_balanced else scored.accuracy, -scored.loss

    best, highest = first, merit(first) if len(validation) else None
    for rate in request.rates:
        for model in _training(images, request, first, rate, "balanced" if balances else config.loss):
            if highest is None:
                best = model
            elif (found := merit(model)) > highest:
                best, highest = model, found
        if highest is None and best is not first:
            break
    return best


def _own_head(images: SiteImages, class_weights: np.ndarray | None) -> np.ndarray:
    features, labels = images.features(images.rows), images.split.labels[images.rows]
    class_weights = np.ones(len(images.job.classes)) if class_weights is None else class_weights
    solver, groups = Solver(Sums.of(features, labels, class_weights)), images.split.groups_or_pictures[images.rows]
    return solver.calibrated_head(solver.left_out_losses(features, labels, class_weights[labels], groups))


def _training(images: SiteImages, request: Compare, model: Model, rate: float, loss: str) -> Iterator[Model]:
    """The models at a few points of one training. It ends early where it diverges."""
    job, shared = images.job, images.worker
    steps = max(request.least_steps, math.ceil(request.passes * math.ceil(len(images.rows) / job.config.batch_size)))
    parts = min(_EVALUATIONS, steps)
    config = job.config.replace(
        learning_rate=rate, loss=loss, local_steps=-(-steps // parts), num_server_rounds=parts, schedule_rounds=0
    )
    worker, state = Worker(config, shared.network, shared.dataset, job.mean, job.std), Model()
    for part in range(1, parts + 1):
        trained = worker.train(Task(images.visit.client, part, images.rows, model, state))
        model, state = model | {name: array.copy() for name, array in trained.model.items()}, trained.state
        if not np.isfinite(model["weights"]).all():
            return
        yield model
