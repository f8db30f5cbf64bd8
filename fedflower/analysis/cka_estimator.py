"""Minibatch CKA with the unbiased HSIC estimator.

From "Do Wide and Deep Networks Learn the Same Things?" (Nguyen, Raghu, Kornblith):

    CKA = sum HSIC(K, L) / sqrt(sum HSIC(K, K) * sum HSIC(L, L)),    summed over batches

Unbiased HSIC is the inner product of the two U-centred Gram matrices. So one pass of a model over a batch gives a
short vector per layer, and every comparison with another layer or model is a dot product.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedflower.base.errors import InputError, did_you_mean

MIN_BATCH = 4

# Matrix products round the rows of a batch differently, so a constant layer's rows agree only to a few last bits.
_NOISE_IN_EPSILONS = 32
_FLOAT64_NOISE = 1e-12
_VALUES_PER_BLOCK = 2**17  # a megabyte of float64, which stays in the processor's cache

Batch = Tensor | Sequence[Tensor]
"""Inputs, or a sequence that begins with them, as a DataLoader gives."""


@dataclass(frozen=True, eq=False)
class LayerSimilarity:
    """CKA of each layer of one model (`rows`) with each of another (`columns`). NaN means undefined."""

    rows: tuple[str, ...]
    columns: tuple[str, ...]
    matrix: np.ndarray

    @property
    def same_layer(self) -> dict[str, float]:
        """The CKA of each layer name that both models have."""
        column_of = {name: column for column, name in enumerate(self.columns)}
        shared = ((row, name) for row, name in enumerate(self.rows) if name in column_of)
        return {name: float(self.matrix[row, column_of[name]]) for row, name in shared}

    @property
    def overall(self) -> float:
        """The mean of the same-layer values that are defined."""
        return float(defined_mean(np.array(list(self.same_layer.values()))))


def cka(
    first: nn.Module,
    second: nn.Module,
    batches: Iterable[Batch],
    first_layers: Sequence[str] | None = None,
    second_layers: Sequence[str] | None = None,
) -> LayerSimilarity:
    """Compare every layer of two models, in evaluation mode, on batches of at least 4 inputs.

    The layers are the named submodules; by default the leaves with parameters. Their outputs must have the batch
    first. A layer whose output does not depend on the input is undefined.

    >>> cka(model, other, images.split(50)).same_layer
    """
    one, other = _Probe(first, first_layers), _Probe(second, second_layers)
    cross = first_own = second_own = torch.zeros((), dtype=torch.float64)
    for inputs in _checked(batches):
        a, b = one.hsic_vectors(inputs), other.hsic_vectors(inputs)
        cross, first_own, second_own = cross + a @ b.T, first_own + a.square().sum(1), second_own + b.square().sum(1)
    return LayerSimilarity(one.layers, other.layers, _normalised(cross, first_own, second_own))


def same_layer_cka(models: Sequence[nn.Module], batches: Iterable[Batch]) -> tuple[tuple[str, ...], np.ndarray]:
    """The layers of models of one architecture, and CKA as models x models x layers. Each runs once per batch."""
    probes = [_Probe(model, None) for model in models]
    sums = torch.zeros((), dtype=torch.float64)
    for inputs in _checked(batches):
        per_model = [probe.hsic_vectors(inputs) for probe in probes]
        if any(probe.layers != probes[0].layers for probe in probes):
            raise InputError("The models do not run the same layers. Compare them in pairs, with `cka`.")
        vectors = torch.stack(per_model, dim=1)
        sums = sums + vectors @ vectors.mT
    own = sums.diagonal(dim1=1, dim2=2)
    return probes[0].layers, np.moveaxis(_normalised(sums, own, own), 0, -1)


def hsic_vector(activations: Tensor) -> Tensor:
    """From one row per input, a float64 vector whose dot product with another layer's is their unbiased HSIC."""
    count = len(activations)
    gram, energy = _centred_gram(activations)
    if not gram.isfinite().all():
        return gram.new_full((count * (count - 1) // 2,), math.nan)
    spread, size = gram.trace(), gram.norm()
    sums = gram.fill_diagonal_(0).sum(1)
    centred = gram - (sums[:, None] + sums) / (count - 2) + sums.sum() / ((count - 1) * (count - 2))
    above = centred[tuple(torch.triu_indices(count, count, 1, device=gram.device))]
    # CKA divides by the size of this vector, which would blow pure rounding noise up into a plausible number.
    if spread <= _relative_noise(activations.dtype) ** 2 * energy or above.norm() <= _FLOAT64_NOISE * size:
        return torch.zeros_like(above)
    return above * math.sqrt(2 / (count * (count - 3)))


def defined_mean(values: np.ndarray) -> np.ndarray:
    """Along the last axis, without the NaNs; NaN where there is nothing else."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=-1) / np.sum(~np.isnan(values), axis=-1)


def check_batch_size(size: int) -> None:
    if size < MIN_BATCH:
        raise InputError(f"A CKA batch of {size} is too small for the unbiased estimator. Use at least {MIN_BATCH}.")


class _Probe:
    """Runs a model, and reduces each layer's output as it appears: in-place operations overwrite it later."""

    def __init__(self, model: nn.Module, names: Sequence[str] | None) -> None:
        modules = dict(model.named_modules())
        if names is None:
            names = [name for name, module in modules.items() if list(module.parameters()) and not [*module.children()]]
        if unknown := [name for name in names if name not in modules]:
            raise InputError(f"The model has no layer {unknown[0]!r}.{did_you_mean(unknown[0], modules)}")
        self.model, self.watched = model, {name: modules[name] for name in names}
        self.layers: tuple[str, ...] = ()

    def hsic_vectors(self, inputs: Tensor) -> Tensor:
        """A row per layer, in order of execution. A module's second call is the layer `name#2`."""
        vectors: dict[str, Tensor] = {}
        calls: Counter[str] = Counter()

        def record(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            output = output[0] if isinstance(output, tuple | list) else output
            # Windowed attention has several rows per input; a table of positions has none.
            if isinstance(output, Tensor) and output.ndim and output.numel() and len(output) % len(inputs) == 0:
                calls[name] += 1
                layer = name if calls[name] == 1 else f"{name}#{calls[name]}"
                vectors[layer] = hsic_vector(_one_row_each(output, len(inputs)))

        weight = next(self.model.parameters(), inputs)
        hooks = [module.register_forward_hook(partial(record, name)) for name, module in self.watched.items()]
        try:
            with torch.no_grad(), _evaluating(self.model):
                # A copy, since a model may change its input in place.
                self.model(inputs.to(weight.device, weight.dtype if inputs.is_floating_point() else None, copy=True))
        finally:
            for hook in hooks:
                hook.remove()
        if not vectors:
            raise InputError("No layer of the model gave an output with the batch first. Name the layers to compare.")
        if self.layers and self.layers != tuple(vectors):
            raise InputError("The model's layers differ from batch to batch. Name layers that always run.")
        self.layers = tuple(vectors)
        return torch.stack(list(vectors.values())).cpu()


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _checked(batches: Iterable[Batch]) -> Iterator[Tensor]:
    if isinstance(batches, Tensor):
        raise InputError("CKA takes batches, not one tensor. Pass [inputs], or inputs.split(50).")
    inputs = None
    for batch in batches:
        inputs = batch if isinstance(batch, Tensor) else batch[0]
        check_batch_size(len(inputs))
        yield inputs
    if inputs is None:
        raise InputError("CKA needs at least one batch.")


def _one_row_each(output: Tensor, count: int) -> Tensor:
    """The order of features does not matter, so they are read as they lie in memory, without a copy."""
    axes = sorted(range(1, output.ndim), key=output.stride, reverse=True)
    return output.permute(0, *axes).reshape(count, -1)


def _centred_gram(activations: Tensor) -> tuple[Tensor, Tensor]:
    """The Gram matrix about the batch's mean, and the sum of squares of that mean over the batch.

    HSIC ignores the mean, and taking it out first keeps a large one from cancelling the digits that matter.
    """
    count = len(activations)
    gram = activations.new_zeros((count, count), dtype=torch.float64)
    energy = gram.new_zeros(())
    values = _VALUES_PER_BLOCK if activations.is_cpu else 256 * _VALUES_PER_BLOCK
    for part in activations.split(max(256, values // count), dim=1):
        block = part.to(torch.float64, copy=True)
        mean = block.mean(0)
        gram.addmm_(block.sub_(mean), block.T)
        energy += mean @ mean
    return gram, count * energy


def _relative_noise(dtype: torch.dtype) -> float:
    """Half-precision layers sum in float32, and round once."""
    own = torch.finfo(dtype if dtype.is_floating_point else torch.float64).eps
    return max(own, _NOISE_IN_EPSILONS * min(own, torch.finfo(torch.float32).eps))


def _normalised(cross: Tensor, rows_own: Tensor, columns_own: Tensor) -> np.ndarray:
    """A constant layer's sums are exactly 0, which gives NaN."""
    return (cross / (rows_own.sqrt()[..., :, None] * columns_own.sqrt()[..., None, :])).clamp(-1, 1).numpy()
