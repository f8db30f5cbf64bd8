"""Quick matrix products for training.

They go through oneDNN where the processor has AVX-512, which PyTorch's default BLAS leaves unused on AMD.
Without AVX-512, the default is the faster one.
"""

from typing import Any

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
PREFERS_ONEDNN = _HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"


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
    is_held = torch.is_grad_enabled() and not weight.requires_grad  # as in a private step, whose `vmap` needs stock ops
    if is_held or not _suits_onednn(inputs):
        return torch.nn.functional.linear(inputs, weight)
    return _Linear.apply(inputs, weight)
