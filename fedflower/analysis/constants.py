"""Estimate the stability theory's constants on a stored run.

Each is the largest value seen on a few models and clients, so it is a lower estimate of a supremum.
"""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedflower.analysis.run_data import model_inputs, own_dataset
from fedflower.base.errors import InputError
from fedflower.base.seeds import generator
from fedflower.models.stored import load_model
from fedflower.runs.folder import kept_model_file
from fedflower.runs.reader import Run, load_run
from fedflower.theory import Constants
from fedflower.training.device import scoring_device, set_up_gpu

_CLIENTS = 4
_POWER_ITERATIONS = 20
# Images per client and in the Hessian's batch: fewer where they are large, to bound the time and the memory.
_FEWEST_IMAGES, _MOST_IMAGES, _PIXELS = 4, 32, 32 * 64 * 64
_SMALLEST = 1e-12
_C_RANGE = (0.01, 0.99)
_REMEDY = "Give the constants as options, without --from-run."


@dataclass(frozen=True)
class SampleGradients:
    noise: float
    largest_norm: float
    largest_loss: float


def estimate_constants(folder: Path) -> Constants:
    """L, sigma, G and U, from the final model and the first and middle kept aggregates, on four clients' images.

    c is learning-rate x L. The theorems need it inside (0, 1), so it is moved into [0.01, 0.99] with a logged warning.
    Where the product is not below 1, they do not cover the run: they describe one with a smaller step.
    """
    run = load_run(folder)
    set_up_gpu(run.config)
    labelled, device = own_dataset(run, _REMEDY).train, scoring_device(run.config)
    holdings = [np.array(rows) for rows in run.partition or () if rows]
    if not holdings:
        raise InputError(f"{run.path} has no partition.json, so its clients' images are unknown. {_REMEDY}")
    rng = generator(run.config.seed, "constants")
    count = min(_MOST_IMAGES, max(_FEWEST_IMAGES, _PIXELS // run.info["input_size"] ** 2))
    holdings = [holdings[client] for client in rng.permutation(len(holdings))[:_CLIENTS]]

    def sample_of(rows: np.ndarray) -> tuple[Tensor, Tensor]:
        return next(model_inputs(run, labelled, rng.permutation(rows)[:count], device).in_order(count))

    hessian_batch, samples = sample_of(np.concatenate(holdings)), [sample_of(rows) for rows in holdings]
    curvatures, gradients = [], []
    for file in (run.path / "model.safetensors", *_earlier_models(run)):
        model = load_model(run, file).to(device)
        curvatures.append(largest_curvature(model, *hessian_batch))
        gradients += [sample_gradients(model, *s, len(rows)) for s, rows in zip(samples, holdings, strict=True)]
    largest = np.array([
        np.max(curvatures),
        np.max([found.noise for found in gradients]),
        np.max([found.largest_norm for found in gradients[: len(samples)]]),  # at the final model
        np.max([found.largest_loss for found in gradients]),
    ])  # fmt: skip
    if not np.isfinite(largest).all():
        raise InputError(f"The loss of {run.path} is not finite: its training diverged. {_REMEDY}")
    smoothness, noise, lipschitz, loss_ceiling = largest.clip(min=_SMALLEST).tolist()
    return Constants(smoothness, noise, lipschitz, loss_ceiling, _usable_c(run.config.learning_rate * smoothness))


@torch.enable_grad()
def largest_curvature(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """The largest magnitude of an eigenvalue of the mean loss's Hessian, by power iteration."""
    weights = _trainable(model)
    with sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
        gradient = _gradient(functional.cross_entropy(model(images), labels), weights, create_graph=True)
    direction = torch.randn(len(gradient), generator=torch.Generator().manual_seed(0)).to(gradient)
    length = float(direction.double().norm())
    for _ in range(_POWER_ITERATIONS):
        direction = _gradient(gradient @ (direction / length), weights)
        if not 0 < (length := float(direction.double().norm())) < math.inf:
            break
    return length


@torch.enable_grad()
def sample_gradients(model: nn.Module, images: Tensor, labels: Tensor, held: int) -> SampleGradients:
    """Gradients on a random sample of the `held` images of one client. Only their running sums are kept."""
    weights, count = _trainable(model), len(images)
    total, losses, norms = images.new_zeros((), dtype=torch.float64), [], []
    for image, label in zip(images.split(1), labels.split(1), strict=True):
        loss = functional.cross_entropy(model(image), label)
        gradient = _gradient(loss, weights).double()
        total = total + gradient
        losses.append(loss.item())
        norms.append(gradient.norm().item())
    scatter = np.maximum(0, np.square(norms).sum() - (total @ total).item() / count)
    # Unbiased for the mean squared distance from the client's full gradient, and exact when the sample is all it has.
    variance = scatter / max(1, count - 1) * (held - 1) / held
    return SampleGradients(math.sqrt(variance), float(np.max(norms)), float(np.max(losses)))


def _earlier_models(run: Run) -> list[Path]:
    rounds = [number for number in run.config.kept_rounds if number < run.config.num_server_rounds]
    files = [file for number in rounds if (file := kept_model_file(run.path, number)).is_file()]
    return list(dict.fromkeys([files[0], files[len(files) // 2]])) if files else []


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _gradient(value: Tensor, weights: list[nn.Parameter], create_graph: bool = False) -> Tensor:
    parts = torch.autograd.grad(value, weights, retain_graph=True, create_graph=create_graph, materialize_grads=True)
    return torch.cat([part.reshape(-1) for part in parts])


def _usable_c(product: float) -> float:
    c = min(max(product, _C_RANGE[0]), _C_RANGE[1])
    if c != product:
        reach = " The theorems need it below 1, so they do not cover this run's step size." if product >= 1 else ""
        logging.getLogger(__name__).warning(
            "learning-rate x L is %.3g.%s The estimate of c is set to %g; --c overrides it.", product, reach, c
        )
    return c
