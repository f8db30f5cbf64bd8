"""CKA among the models that a run kept: each client after its training, and that round's aggregate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

from fedflower.analysis.cka_estimator import MIN_BATCH, check_batch_size, defined_mean, same_layer_cka
from fedflower.analysis.run_data import as_run, model_inputs, testing_images
from fedflower.base.errors import InputError
from fedflower.base.seeds import generator
from fedflower.config import Scalar
from fedflower.models.stored import load_model
from fedflower.runs.folder import kept_model_file
from fedflower.runs.reader import Run
from fedflower.training.device import scoring_device, set_up_gpu

_IMAGES_PER_CLASS = 5
_LARGEST_DEFAULT_BATCH = 128
_LARGEST_BATCH = 1024
_DEFAULT_BATCHES = 20


@dataclass(frozen=True, eq=False)
class RoundSimilarity:
    """Same-layer CKA in one round. The models are `clients` in order, then the server. NaN means undefined."""

    round: int
    clients: tuple[int, ...]
    absent_clients: tuple[int, ...]
    """Kept clients without a model: they were not sampled in this round, or failed."""
    layers: tuple[str, ...]
    values: np.ndarray
    """Models x models x layers."""
    batches: int
    batch_size: int

    @property
    def against_server(self) -> np.ndarray:
        """Clients x layers."""
        return self.values[:-1, -1]

    @property
    def between_models(self) -> np.ndarray:
        """Models x models: the mean over layers."""
        return defined_mean(self.values)

    @property
    def overall(self) -> float:
        """The clients' mean similarity to the server."""
        return float(defined_mean(self.between_models[:-1, -1]))

    @property
    def among_clients(self) -> float:
        """The mean over pairs of clients."""
        return float(defined_mean(self.between_models[np.triu_indices(len(self.clients), 1)]))


def compare_kept_models(
    run: Run | str | Path,
    rounds: Sequence[int] | None = None,
    *,
    clients: Sequence[int] | None = None,
    batches: int | None = None,
    batch_size: int | None = None,
    dataset: str | Path | None = None,
    settings: Mapping[str, Scalar] | None = None,
    on_batch: Callable[[int, int], None] = lambda done, total: None,
) -> list[RoundSimilarity]:
    """Compare the models of `keep-rounds` and `keep-clients`, all on the same test batches. No file is written.

    By default there are 20 batches of 5 images per class, as far as the test split goes. `dataset` and `settings`
    name other images, as for `evaluate`.
    """
    run = as_run(run)
    wanted = _wanted_clients(run, clients)
    present = _clients_by_round(run, rounds, wanted)
    set_up_gpu(run.config)
    device = scoring_device(run.config)
    _check_memory(run, present, device)
    split = testing_images(run, dataset, settings)
    rows = balanced_batches(split.labels, batches, batch_size)
    count, size = rows.shape

    def images(batches_before: int) -> Iterator[torch.Tensor]:
        for done, batch_rows in enumerate(rows, start=batches_before + 1):
            yield next(model_inputs(run, split, batch_rows, device).in_order(size))[0]
            on_batch(done, count * len(present))

    results: list[RoundSimilarity] = []
    for number, owners in present.items():
        files = [kept_model_file(run.path, number, owner) for owner in (*owners, None)]
        layers, values = same_layer_cka(
            [load_model(run, file).to(device) for file in files], images(count * len(results))
        )
        absent = tuple(client for client in wanted if client not in owners)
        results.append(RoundSimilarity(number, owners, absent, layers, values, count, size))
    return results


def balanced_batches(labels: np.ndarray, batches: int | None = None, batch_size: int | None = None) -> np.ndarray:
    """Disjoint rows, batches x batch size, with the classes in turn while they last. Every run gets the same ones."""
    if batches is not None and batches < 1:
        raise InputError(f"CKA cannot use {batches} batches. Use at least 1.")
    if batch_size is None:
        most = min(_IMAGES_PER_CLASS * len(np.unique(labels)), _LARGEST_DEFAULT_BATCH, len(labels) // (batches or 1))
        batch_size = max(MIN_BATCH, most)
    check_batch_size(batch_size)
    if batch_size > _LARGEST_BATCH:
        raise InputError(f"A CKA batch holds at most {_LARGEST_BATCH} images. Use more batches instead.")
    batches = batches or max(1, min(_DEFAULT_BATCHES, len(labels) // batch_size))
    if batches * batch_size > len(labels):
        raise InputError(
            f"CKA needs {batches} x {batch_size} test images, and there are {len(labels)}. "
            "Lower --batches or --batch-size, or give more images with --dataset."
        )
    shuffled = generator(0, "cka").permutation(len(labels))
    by_class = np.argsort(labels[shuffled], kind="stable")
    sorted_labels = labels[shuffled][by_class]
    turn = np.empty(len(labels), dtype=np.int64)
    turn[by_class] = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    return shuffled[np.argsort(turn, kind="stable")][: batches * batch_size].reshape(batches, batch_size)


def _wanted_clients(run: Run, clients: Sequence[int] | None) -> list[int]:
    kept = run.config.kept_clients
    if stray := sorted(set(clients or ()) - set(kept)):
        raise InputError(f"Client {stray[0]} was not kept. Choose from keep-clients = {run.config.keep_clients}.")
    return sorted(set(clients or kept))


def _clients_by_round(run: Run, rounds: Sequence[int] | None, wanted: list[int]) -> dict[int, tuple[int, ...]]:
    kept = [number for number in run.config.kept_rounds if kept_model_file(run.path, number).is_file()]
    if not kept and run.config.kept_rounds:
        raise InputError(
            f"{run.path} holds no model of keep-rounds = {run.config.keep_rounds}, and the run is {run.status}. "
            "Let it reach such a round, or restore its kept/ folder."
        )
    if not kept:
        raise InputError(f"{run.path} kept no models. Run again with keep-rounds, such as --set keep-rounds=10,20.")
    if stray := sorted(set(rounds or ()) - set(kept)):
        raise InputError(f"Round {stray[0]} was not kept. Choose from {', '.join(map(str, kept))}.")
    present = {
        number: tuple(client for client in wanted if kept_model_file(run.path, number, client).is_file())
        for number in sorted(set(rounds or kept))
    }
    if not any(present.values()):
        raise InputError(
            f"None of the kept clients was sampled in round {' or '.join(map(str, present))}, so only the server has "
            "a model. Run again with more keep-clients, or with fraction-train = 1."
        )
    return present


def _check_memory(run: Run, present: Mapping[int, tuple[int, ...]], device: torch.device) -> None:
    """A round's models stay loaded together, so that no batch has to be remembered."""
    models = 1 + max(map(len, present.values()))
    needed = models * 4 * run.info["parameters"]
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"{models} models need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. Choose fewer with --clients."
        )
