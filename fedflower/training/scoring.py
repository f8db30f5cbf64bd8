"""Loss and accuracy of a model."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import numpy as np
import torch
from torch.nn import functional

from fedflower.base.seeds import generator
from fedflower.config import Config
from fedflower.models.network import Network
from fedflower.runs.tally import Tally
from fedflower.training.client_data import ClientData


def score(network: Network, data: ClientData, threads: int = 1) -> tuple[float, float]:
    """Mean cross-entropy, and accuracy in 0..1."""
    loss_sum, predicted = classify(network, data, threads)
    return loss_sum / len(data), int((predicted == data.split.labels[data.rows]).sum()) / len(data)


def tally(network: Network, data: ClientData, threads: int = 1) -> Tally:
    loss_sum, predicted = classify(network, data, threads)
    return Tally.of(data.split.labels[data.rows], predicted, loss_sum)


def classify(network: Network, data: ClientData, threads: int = 1) -> tuple[float, np.ndarray]:
    """The summed cross-entropy, and each image's class. Threads take whole batches, so they do not change either."""
    if network.classify_elsewhere:
        return network.classify_elsewhere(data.split, data.rows)
    network.module.eval()
    data.load(threads)

    @torch.no_grad()
    def classify_part(part: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        outputs = ((network(images), labels) for images, labels in data.in_order(part=part, parts=threads))
        return [
            (functional.cross_entropy(logits, labels, reduction="sum"), logits.argmax(1)) for logits, labels in outputs
        ]

    with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        parts = pool.map(classify_part, range(threads)) if threads > 1 else [classify_part(0)]
        batches = [batch for dealt in zip_longest(*parts) for batch in dealt if batch]
    if not batches:
        return 0.0, np.zeros(0, dtype=np.int64)
    # Read only now, so that no batch waits for a GPU.
    losses, classes = zip(*batches, strict=True)
    return math.fsum(torch.stack(losses).tolist()), torch.cat(classes).cpu().numpy()


def fixed_sample(rows: np.ndarray, size: int) -> np.ndarray:
    """The same rows for every round and seed, so that scores can be compared. Size 0 means all."""
    if not 0 < size < len(rows):
        return rows
    return np.sort(generator(0, "evaluation").choice(rows, size, replace=False))


def rows_like(config: Config, client: int, own_labels: np.ndarray, test_labels: np.ndarray) -> np.ndarray:
    """Test rows in a client's own label proportions, as far as the test split has its classes."""
    own = np.bincount(own_labels[np.isin(own_labels, test_labels)])
    if not own.any():
        return np.zeros(0, dtype=np.int64)
    counts = np.diff(np.round(np.cumsum(own) / own.sum() * config.personalised_samples), prepend=0).astype(int)
    rng = generator(config.seed, "personalised", client)
    pools = {label: np.flatnonzero(test_labels == label) for label in np.flatnonzero(counts)}
    return np.concatenate([np.resize(rng.permutation(pool), counts[label]) for label, pool in pools.items()])
