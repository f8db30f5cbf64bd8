"""The layers of `resnet18-gn` below its head, as one node for autograd.

At small batches, a CPU spends a tenth of a step on autograd's nodes and on calling modules. This runs the same kernels
on the same numbers, so it changes no bit. It calls no hooks below the head, and has neither second derivatives nor a
gradient for the images.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fedflower.models.matmul import times_transposed
from fedflower.models.tap_conv import TapConv

_aten = torch.ops.aten
_convolution_backward, _group_norm_backward = (
    _aten.convolution_backward.default,
    _aten.native_group_norm_backward.default,
)
_threshold_backward = _aten.threshold_backward.default
_POOLING = [3, 3], [2, 2], [1, 1], [1, 1], False


class _Layer:
    """A convolution and the GroupNorm after it. `place` is where its three parameters stand among the trunk's."""

    def __init__(self, convolution: Any, norm: nn.GroupNorm, place: int) -> None:
        self.convolution, self.norm, self.place = convolution, norm, place
        self.parameters = convolution.weight, norm.weight, norm.bias
        self._selection = getattr(convolution, "selection", None)
        self._is_taps = isinstance(convolution, TapConv)

    def forward(self, maps: Tensor, kept: list[Tensor]) -> Tensor:
        layer, (weight, scale, shift), batch = self.convolution, self.parameters, maps.shape[0]
        if self._is_taps:
            matrix, patches = weight.flatten(1), maps.flatten(2).mT
            if self._selection is not None:
                patches = torch.bmm(self._selection.expand(batch, -1, -1), patches)
            operands = patches.reshape(-1, matrix.shape[1]), matrix
            raw = times_transposed(*operands).view(batch, *layer.output_size, -1).permute(0, 3, 1, 2)
        else:
            operands = maps, weight
            raw = torch.conv2d(maps, weight, None, layer.stride, layer.padding)
        _, channels, height, width = raw.shape
        sizes = batch, channels, height * width, self.norm.num_groups
        outputs, mean, inverse_spread = torch.native_group_norm(raw, scale, shift, *sizes, self.norm.eps)
        kept += maps, *operands, raw, mean, inverse_spread
        return outputs

    def backward(self, upstream: Tensor, kept: list[Tensor], gradients: list[Any]) -> Tensor:
        """Takes what `forward` kept off the end of `kept`, and returns the gradient of its maps."""
        maps, inputs, weight, raw, mean, inverse_spread = kept[-6:]
        del kept[-6:]
        layer, place, (batch, channels, height, width) = self.convolution, self.place, raw.shape
        sizes = batch, channels, height * width, self.norm.num_groups
        upstream, gradients[place + 1], gradients[place + 2] = _group_norm_backward(
            upstream, raw, mean, inverse_spread, self.parameters[1], *sizes, [True] * 3
        )
        if not self._is_taps:
            wanted = [place > 0, True, False]  # the images need no gradient
            downstream, gradients[place], _ = _convolution_backward(
                upstream, inputs, weight, None, layer.stride, layer.padding, [1, 1], False, [0, 0], 1, wanted
            )
            return downstream
        rows, shape = upstream.permute(0, 2, 3, 1).reshape(-1, channels), self.parameters[0].shape
        patches = times_transposed(rows, weight.t()).view(batch, -1, shape[2])
        gradients[place] = times_transposed(rows.t(), inputs.t()).view(shape)
        if self._selection is not None:
            patches = torch.bmm(self._selection.expand(batch, -1, -1).mT, patches)
        return patches.view(batch, *maps.shape[2:], -1).permute(0, 3, 1, 2)


class ResNetTrunk:
    """The layers below the head of torchvision's ResNet of basic blocks with GroupNorm."""

    def __init__(self, model: Any) -> None:
        self.parameters: list[Tensor] = []
        self.stem = self._layer(model.conv1, model.bn1)
        self.blocks = [
            (
                self._layer(*block.downsample) if block.downsample else None,
                self._layer(block.conv1, block.bn1),
                self._layer(block.conv2, block.bn2),
            )
            for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4)
        ]
        self._model = model

    def serves(self, images: Tensor) -> bool:
        is_plain = self._model.training and images.is_cpu and not torch.is_autocast_enabled("cpu")
        return is_plain and images.is_contiguous(memory_format=torch.channels_last)

    def logits(self, images: Tensor) -> Tensor:
        return self._model.fc(self._model.avgpool(_OneNode.apply(self, images, *self.parameters)).flatten(1))

    def _layer(self, convolution: nn.Module, norm: nn.GroupNorm) -> _Layer:
        layer = _Layer(convolution, norm, len(self.parameters))
        self.parameters += layer.parameters
        return layer


class _OneNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trunk: ResNetTrunk, images: Tensor, *_: Tensor) -> Tensor:
        kept: list[Tensor] = []
        # Pooling first gives the same result, and leaves ReLU a quarter of the work.
        unpooled = trunk.stem.forward(images, kept)
        maps, positions = _aten.max_pool2d_with_indices.default(unpooled, *_POOLING)
        kept += unpooled, positions, maps.relu_()
        for downsample, first, second in trunk.blocks:
            shortcut = downsample.forward(maps, kept) if downsample else maps
            maps = second.forward(first.forward(maps, kept).relu_(), kept).add_(shortcut).relu_()
            kept.append(maps)
        ctx.trunk = trunk
        ctx.save_for_backward(*kept)
        return maps

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        trunk, kept = ctx.trunk, list(ctx.saved_tensors)
        gradients: list[Any] = [None] * len(trunk.parameters)
        for downsample, first, second in reversed(trunk.blocks):
            of_sum = _threshold_backward(upstream, kept.pop(), 0).contiguous(memory_format=torch.channels_last)
            inner = kept[-6]
            upstream = _threshold_backward(second.backward(of_sum, kept, gradients), inner, 0)
            upstream = first.backward(upstream, kept, gradients)
            upstream.add_(downsample.backward(of_sum, kept, gradients) if downsample else of_sum)
        upstream, positions = _threshold_backward(upstream, kept.pop(), 0), kept.pop()
        upstream = _aten.max_pool2d_with_indices_backward.default(upstream, kept.pop(), *_POOLING, positions)
        trunk.stem.backward(upstream, kept, gradients)
        return None, None, *gradients
