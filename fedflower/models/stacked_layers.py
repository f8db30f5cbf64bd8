"""Layers of several clients at once, each with weights of its own.

Maps are (images, clients * channels, height, width) in channels-last memory, so that a convolution is a grouped one and
pooling needs no change. Vectors are (clients, images, features), so that a linear layer is a batched matrix product.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.models.tap_conv import TapConv


class StackedLayers:
    """`weights` maps each parameter of the one model to the same parameter of all clients, stacked."""

    def __init__(self, weights: Mapping[Tensor, Tensor], clients: int) -> None:
        self.weights, self.clients = weights, clients

    def as_maps(self, images: Tensor) -> Tensor:
        """The argument has the shape (clients, images, channels, height, width)."""
        return images.permute(1, 3, 4, 0, 2).flatten(3).permute(0, 3, 1, 2)

    def as_vectors(self, maps: Tensor) -> Tensor:
        return maps.reshape(len(maps), self.clients, -1).transpose(0, 1)

    def convolve(self, layer: nn.Module, maps: Tensor) -> Tensor:
        if isinstance(layer, TapConv):
            return self._convolve_taps(layer, maps)
        assert isinstance(layer, nn.Conv2d)
        weight, bias = self._joined(layer.weight), None if layer.bias is None else self._joined(layer.bias)
        groups = self.clients * layer.groups
        return functional.conv2d(maps, weight, bias, layer.stride, layer.padding, layer.dilation, groups)

    def normalize(self, layer: nn.GroupNorm, maps: Tensor) -> Tensor:
        weight, bias = self._joined(layer.weight), self._joined(layer.bias)
        return functional.group_norm(maps, self.clients * layer.num_groups, weight, bias, layer.eps)

    def linear(self, layer: nn.Linear, vectors: Tensor) -> Tensor:
        return torch.baddbmm(self.weights[layer.bias].unsqueeze(1), vectors, self.weights[layer.weight].mT)

    def _convolve_taps(self, layer: TapConv, maps: Tensor) -> Tensor:
        assert layer.bias is None
        images, weight = len(maps), self.weights[layer.weight]
        _, _, taps, channels = weight.shape
        patches = maps.flatten(2).mT
        if layer.selection is not None:
            patches = torch.bmm(layer.selection.expand(images, -1, -1), patches)
        patches = patches.reshape(-1, taps, self.clients, channels).permute(2, 0, 1, 3).flatten(2)
        # In this order, the weights' gradient comes out in the order in which they are stored.
        outputs = torch.bmm(weight.flatten(2), patches.mT)
        return outputs.permute(2, 0, 1).contiguous().view(images, *layer.output_size, -1).permute(0, 3, 1, 2)

    def _joined(self, parameter: Tensor) -> Tensor:
        """All clients' output channels in a row."""
        stacked = self.weights[parameter]
        if stacked.ndim == 5:
            return stacked.permute(0, 1, 3, 4, 2).flatten(0, 1).permute(0, 3, 1, 2)
        return stacked.flatten()
