"""Matrix products: quick ones for training, and an exact one for sums of models.

The quick ones go through oneDNN where the processor has AVX-512, which PyTorch's default BLAS leaves unused on AMD.
Without AVX-512, the default is the faster one.
"""

from typing import Any

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
PREFERS_ONEDNN = _HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
_BLOCK_NUMBERS = 2**23


def weighted_rows(weights: Tensor, rows: Tensor) -> Tensor:
    """weights @ rows, summed in float64 whatever `rows` hold.

    Variables, drivers and users' code can all round a float32 product to TF32, where three thirds make 0.99976.
    """
    used = weights.any(0).nonzero()[:, 0]
    weights, used = weights[:, used].to(rows.device, torch.float64), used.to(rows.device)
    sums, width = rows.new_empty(len(weights), rows.shape[1]), _BLOCK_NUMBERS // max(weights.shape)
    for start in range(0, rows.shape[1], width):
        sums[:, start : start + width] = weights @ rows[used, start : start + width].double()
    return sums


def _suits_onednn(tensor: Tensor) -> bool:
    is_plain_float = tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return PREFERS_ONEDNN and tensor.is_cpu and is_plain_float


def times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T, without autograd."""
    if _suits_onednn(left):
        return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right, None, "none", [], "")
    return left @ right.t()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return times_transposed(inputs, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weight = ctx.saved_tensors
        return times_transposed(upstream, weight.t()), times_transposed(upstream.t(), inputs.t())


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    return _Linear.apply(inputs, weight) if _suits_onednn(inputs) else torch.nn.functional.linear(inputs, weight)
