"""A site scores three models on its test images: its own, the federated one, and one that never saw it."""

from typing import Any

import numpy as np
import torch

from fedflower.client.alone import alone_model
from fedflower.client.site_images import SiteImages
from fedflower.experiment.worker import Worker
from fedflower.models.network import Network
from fedflower.protocol.survey import FEDERATED, UNSEEN, Compare
from fedflower.ridge.solving import Solver
from fedflower.strategies import Model
from fedflower.training.scoring import classify


def compare(images: SiteImages, request: Compare) -> dict[str, Any]:
    if not len(rows := images.test_rows):
        return {"test_images": 0}
    labels = images.test.labels[rows]
    predicted = {name: _classes(images, model) for name in (FEDERATED, UNSEEN) if (model := images.record(name))}
    if request.penalty is not None:
        others = Solver(images.solver.total.without(images.told_sums()))
        predicted[UNSEEN] = (images.features(rows, images.test) @ others.head(request.penalty)).argmax(axis=1)
    own = alone_model(images, request)
    predicted["alone"] = np.full(len(rows), -1) if own is None else _classes(images, own)

    weights = 1 / np.bincount(labels)[labels] if request.is_balanced else np.ones(len(rows))
    weights /= weights.sum()
    # Images of one group may all be right or wrong together.
    groups = np.unique(images.test.groups_or_pictures[rows], return_inverse=True)[1]
    spread = np.square(np.bincount(groups, weights)).sum()
    right = {name: classes == labels for name, classes in predicted.items()}
    return {name: min(1.0, weights @ is_right) for name, is_right in right.items()} | {
        "test_images": len(rows),
        "effective_images": 1 / spread,
        "clustering": spread / np.square(weights).sum(),
        "disagreement": weights @ (right["alone"] != right[FEDERATED]),
    }


def _classes(images: SiteImages, model: Model) -> np.ndarray:
    """`model` is in the form in which it travels, or else a stock state dict."""
    worker, job = images.worker, images.job
    if "weights" in model:
        worker.network.load(model)
    else:
        architecture, device = worker.network.architecture, worker.network.device
        module = architecture.with_state({name: torch.tensor(array) for name, array in model.items()})
        network = Network(module, architecture, False, device, job.config.precision)
        worker = Worker(job.config.replace(train_only="all"), network, worker.dataset, job.mean, job.std)
    return classify(worker.network, worker.data(images.test, images.test_rows))[1]
