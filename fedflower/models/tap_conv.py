"""A convolution on a tiny map that multiplies no padding.

A tap is one position of the kernel. Where the output is 1x1 or 2x2, most (tap, output) pairs read padding, and
some taps read nothing else. Such dormant taps get no gradient, so every update keeps them a multiple of their
initial value: one number, `dormant`, stands for them all. It is their norm, which keeps weight decay, momentum,
proximal terms, clipping, mixing and distances exact.
"""

from itertools import product
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.models.matmul import linear, times_transposed

Size = tuple[int, int]


class TapConv(nn.Module):
    """Equal to `conv` on inputs of `input_size`."""

    sources: Tensor
    targets: Tensor
    sum_by_source: Tensor
    sum_by_target: Tensor

    def __init__(self, conv: nn.Conv2d, input_size: Size, output_size: Size) -> None:
        super().__init__()
        self.input_size, self.output_size = input_size, output_size
        self.stock_shape = conv.weight.shape
        pairs = _live_pairs(conv, input_size, output_size)
        self.taps = list(pairs)
        self.pairs_per_tap = [len(tap_pairs) for tap_pairs in pairs.values()]
        sources, targets = torch.tensor([pair for tap_pairs in pairs.values() for pair in tap_pairs]).t().contiguous()
        self._reads_all = len(sources) == input_size[0] * input_size[1]
        for name, index, size in (("source", sources, input_size), ("target", targets, output_size)):
            self.register_buffer(f"{name}s", index, persistent=False)
            # A product with 0s and 1s, because index_add is not deterministic on a GPU.
            summation = functional.one_hot(index, size[0] * size[1]).t().to(conv.weight.dtype).contiguous()
            self.register_buffer(f"sum_by_{name}", summation, persistent=False)

        trainable = conv.weight.requires_grad
        kernel = conv.weight.detach().flatten(2)
        live = kernel[:, :, self.taps]
        self.weight = nn.Parameter(live.permute(self._order).clone(memory_format=torch.contiguous_format), trainable)
        self.bias = conv.bias
        self._dormant_taps = [tap for tap in range(kernel.shape[2]) if tap not in pairs]
        if self._dormant_taps:
            self.dormant = nn.Parameter(self._dormant_norm(kernel).to(kernel.dtype).reshape(1), trainable)

    @property
    def _order(self) -> tuple[int, int, int]:
        """From (out, in, tap) to the stored order: one matrix for a 1x1 output, else a matrix per tap."""
        return (0, 2, 1) if self.output_size == (1, 1) else (2, 0, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        weight, device = cast(Tensor, self.weight), inputs.device.type
        if torch.is_autocast_enabled(device):
            inputs, weight = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (inputs, weight))
        if self.output_size == (1, 1):
            positions = inputs.flatten(2).transpose(1, 2)
            seen = positions if self._reads_all else positions.index_select(1, self.sources)
            outputs = linear(seen.flatten(1), weight.flatten(1))[:, :, None, None].clone()
        else:
            outputs = _PerTap.apply(inputs, weight, self)
        return outputs if self.bias is None else outputs + self.bias[:, None, None]

    def stock_weight(self, weight: Tensor, dormant: Tensor | None, initial: Tensor) -> Tensor:
        """The whole kernel. `initial` is the one that this layer was built from."""
        first = initial.flatten(2)
        kernel = torch.zeros_like(first)
        kernel[:, :, self.taps] = weight.permute([self._order.index(axis) for axis in range(3)])
        if dormant is not None and (norm := self._dormant_norm(first).to(first.dtype)) > 0:
            kernel[:, :, self._dormant_taps] = first[:, :, self._dormant_taps] * (dormant / norm)
        return kernel.reshape(self.stock_shape)

    def _dormant_norm(self, kernel: Tensor) -> Tensor:
        # numpy's sum does not depend on the number of threads.
        squares = kernel.double().square().flatten(0, 1).numpy().sum(axis=0)
        return torch.tensor(squares[self._dormant_taps].sum()).sqrt()


def _live_pairs(conv: nn.Conv2d, input_size: Size, output_size: Size) -> dict[int, list[tuple[int, int]]]:
    """For each tap that ever reads the image: its (input position, output position) pairs."""
    pairs: dict[int, list[tuple[int, int]]] = {}
    padding = cast(Size, conv.padding)
    for tap, offset in enumerate(product(*map(range, conv.kernel_size))):
        for target, place in enumerate(product(*map(range, output_size))):
            row, column = (place[i] * conv.stride[i] - padding[i] + offset[i] * conv.dilation[i] for i in (0, 1))
            if 0 <= row < input_size[0] and 0 <= column < input_size[1]:
                pairs.setdefault(tap, []).append((row * input_size[1] + column, target))
    return pairs


def _rows_per_tap(maps: Tensor, positions: Tensor, pairs_per_tap: list[int]) -> tuple[Tensor, ...]:
    batch, channels = maps.shape[:2]
    rows = maps.flatten(2).permute(2, 0, 1).index_select(0, positions).reshape(-1, channels)
    return rows.split([pairs * batch for pairs in pairs_per_tap])


def _summed_into_maps(rows: list[Tensor], summation: Tensor, size: Size) -> Tensor:
    stacked = torch.cat(rows)
    sums = summation.to(stacked.dtype) @ stacked.view(summation.shape[1], -1)
    return sums.view(*size, -1, stacked.shape[1]).permute(2, 3, 0, 1).clone(memory_format=torch.channels_last)


class _PerTap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, conv: TapConv) -> Tensor:
        rows = _rows_per_tap(inputs, conv.sources, conv.pairs_per_tap)
        ctx.conv = conv
        ctx.save_for_backward(weight, *rows)
        products = [times_transposed(tap_rows, tap) for tap_rows, tap in zip(rows, weight, strict=True)]
        return _summed_into_maps(products, conv.sum_by_target, conv.output_size)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        conv, (weight, *rows) = ctx.conv, ctx.saved_tensors
        above = _rows_per_tap(upstream, conv.targets, conv.pairs_per_tap)
        below = [times_transposed(tap_above, tap.t()) for tap_above, tap in zip(above, weight, strict=True)]
        weight_gradient = torch.empty_like(weight)
        for tap_above, tap_rows, tap_gradient in zip(above, rows, weight_gradient, strict=True):
            tap_gradient.copy_(times_transposed(tap_above.t(), tap_rows.t()))
        return _summed_into_maps(below, conv.sum_by_source, conv.input_size), weight_gradient, None
