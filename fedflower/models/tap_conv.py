"""A convolution on a tiny map, as one matrix product over its live taps.

A tap is one position of the kernel. Where the output is 1x1 or 2x2, stock kernels are slow, and some taps may read
nothing but padding. Such dormant taps get no gradient, so every update keeps them a multiple of their initial
value: one number, `dormant`, stands for them all. It is their norm, which keeps weight decay, momentum, proximal
terms, clipping, mixing and distances exact.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.models.matmul import linear

Size = tuple[int, int]


class TapConv(nn.Module):
    """Equal to `conv` on inputs of `input_size`. Its weight is (out channels, live taps, in channels)."""

    selection: Tensor | None

    def __init__(self, conv: nn.Conv2d, input_size: Size, output_size: Size) -> None:
        super().__init__()
        self.output_size = output_size
        reads = _what_each_tap_reads(conv, input_size)
        is_live = reads.any(dim=2).any(dim=0)
        self._live, self._dormant = (mask.nonzero().flatten().tolist() for mask in (is_live, ~is_live))
        # Patches are gathered by a product with 0s and 1s, since indexing has no deterministic gradient on a GPU.
        selection = reads[:, self._live].flatten(0, 1).to(conv.weight.dtype)
        is_identity = torch.equal(selection, torch.eye(selection.shape[1], dtype=selection.dtype))
        self.register_buffer("selection", None if is_identity else selection, persistent=False)

        trainable, kernel = conv.weight.requires_grad, conv.weight.detach().flatten(2)
        live = kernel[:, :, self._live].transpose(1, 2).clone(memory_format=torch.contiguous_format)
        self.weight = nn.Parameter(live, trainable)
        self.bias = conv.bias
        if self._dormant:
            self.dormant = nn.Parameter(self._dormant_norm(kernel).reshape(1), trainable)

    def forward(self, inputs: Tensor) -> Tensor:
        batch, weight = len(inputs), self.weight.flatten(1)
        outputs = linear(self.patches(inputs).reshape(-1, weight.shape[1]), weight).view(batch, *self.output_size, -1)
        return (outputs if self.bias is None else outputs + self.bias).permute(0, 3, 1, 2)

    def patches(self, inputs: Tensor) -> Tensor:
        """What the live taps read, as (images, output positions * taps, channels)."""
        positions = inputs.flatten(2).transpose(1, 2)
        return positions if self.selection is None else torch.bmm(self.selection.expand(len(inputs), -1, -1), positions)

    def stock_weight(self, weight: Tensor, dormant: Tensor | None, initial: Tensor) -> Tensor:
        """The whole kernel. `initial` is the one that this layer was built from."""
        first = initial.flatten(2)
        kernel = torch.zeros_like(first)
        kernel[:, :, self._live] = weight.transpose(1, 2)
        if dormant is not None and (norm := self._dormant_norm(first)) > 0:
            kernel[:, :, self._dormant] = first[:, :, self._dormant] * (dormant / norm)
        return kernel.reshape(initial.shape)

    def _dormant_norm(self, kernel: Tensor) -> Tensor:
        # numpy's sum does not depend on the number of threads.
        squares = kernel.double().square().flatten(0, 1).numpy().sum(axis=0)
        return torch.tensor(squares[self._dormant].sum()).sqrt().to(kernel.dtype)


def _what_each_tap_reads(conv: nn.Conv2d, input_size: Size) -> Tensor:
    """A mask over (output position, tap, input position): whether that tap reads that input for that output."""
    one_hot_maps = torch.eye(input_size[0] * input_size[1]).view(-1, 1, *input_size)
    patches = functional.unfold(one_hot_maps, conv.kernel_size, conv.dilation, cast(Size, conv.padding), conv.stride)
    return patches.permute(2, 1, 0) > 0
