"""A network that runs several clients' weights, each on its own images, in one pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedflower.models.lenet import LeNet
from fedflower.models.network import Network, Segment
from fedflower.models.stacked_layers import StackedLayers
from fedflower.models.tap_conv import TapConv

Forward = Callable[[Any, StackedLayers, Tensor], Tensor]


def why_not_stackable(network: Network) -> str:
    """The reason is empty for a network that `StackedNetwork` can run."""
    modules = list(network.module.modules())
    if _forward_of(network) is None:
        return f"only cnn, resnet18-gn and timm's ViTs can be stacked, and {network.architecture.name} is none of them"
    if network.statistics or network.counters:
        return "the model keeps running statistics"
    if not all(tensor.requires_grad for tensor in network.tensors.values()):
        return "some of the model's weights are frozen"
    rates = (getattr(module, name, 0) for module in modules for name in ("p", "drop_prob", "prob"))
    return "the model has dropout" if any(isinstance(rate, float) and rate > 0 for rate in rates) else ""


class StackedNetwork:
    """Its weights are a matrix with a row per client, each laid out like `network.flat`."""

    def __init__(self, network: Network) -> None:
        forward = _forward_of(network)
        assert forward is not None
        self.network, self._forward = network, forward
        # Splitting at once, gaps and all, makes the gradient of the whole matrix a single concatenation.
        self._lengths: list[int] = []
        self._places: list[int] = []
        gaps: list[int] = []
        end = 0
        for segment in network.parameters:
            if segment.span.start > end:
                self._lengths.append(segment.span.start - end)
                gaps += range(end, segment.span.start)
            self._places.append(len(self._lengths))
            self._lengths.append(segment.span.stop - segment.span.start)
            end = segment.span.stop
        self.gaps = torch.tensor(gaps, dtype=torch.int64, device=network.device)
        """The columns that only align the next parameter."""

    def __call__(self, weights: Tensor, images: Tensor) -> Tensor:
        """Logits as (clients, images, classes), from (clients, images, 3, height, width)."""
        network, pieces = self.network, weights.split(self._lengths, dim=1)
        stacked = {
            network.tensors[segment.name]: _shaped(segment, pieces[place])
            for segment, place in zip(network.parameters, self._places, strict=True)
        }
        with network.autocast():
            return self._forward(network.module, StackedLayers(stacked, len(weights)), images).to(network.dtype)


def _shaped(segment: Segment, rows: Tensor) -> Tensor:
    if not segment.channels_last:
        return rows if len(segment.shape) == 1 else rows.unflatten(1, segment.shape)
    out_channels, in_channels, height, width = segment.shape
    return rows.unflatten(1, (out_channels, height, width, in_channels)).permute(0, 1, 4, 2, 3)


def _forward_of(network: Network) -> Forward | None:
    kind = type(network.module)
    if network.architecture.projection:
        return None
    if kind is LeNet:
        return _lenet
    if network.architecture.name == "resnet18-gn":
        return _resnet
    is_vit = (kind.__module__, kind.__name__) in _TRANSFORMERS
    return _transformer if is_vit and not any(isinstance(part, TapConv) for part in network.module.modules()) else None


_TRANSFORMERS = (
    ("timm.models.vision_transformer", "VisionTransformer"),
    ("timm.models.deit", "VisionTransformerDistilled"),
)


def _lenet(model: LeNet, layers: StackedLayers, images: Tensor) -> Tensor:
    maps = layers.as_maps(images)
    for convolution in (model.conv1, model.conv2):
        maps = functional.max_pool2d(layers.convolve(convolution, maps), 2).relu()
    vectors = layers.as_vectors(model.shrink(maps))
    return layers.linear(model.head, layers.linear(model.fc2, layers.linear(model.fc1, vectors).relu()).relu())


def _resnet(model: Any, layers: StackedLayers, images: Tensor) -> Tensor:
    def normalized(convolution: nn.Module, norm: nn.GroupNorm, maps: Tensor) -> Tensor:
        return layers.normalize(norm, layers.convolve(convolution, maps))

    maps = model.maxpool(normalized(model.conv1, model.bn1, layers.as_maps(images))).relu()
    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        shortcut = normalized(block.downsample[0], block.downsample[1], maps) if block.downsample else maps
        maps = normalized(block.conv1, block.bn1, maps).relu()
        maps = (normalized(block.conv2, block.bn2, maps) + shortcut).relu()
    return layers.linear(model.fc, layers.as_vectors(maps.mean((2, 3))))


def _transformer(model: nn.Module, layers: StackedLayers, images: Tensor) -> Tensor:
    """`vmap` turns each linear layer into a batched product, and leaves timm's many options to timm."""
    weights = {name: layers.weights[parameter] for name, parameter in model.named_parameters()}
    # vmap would run the fused attention of a CPU client by client.
    with sdpa_kernel(SDPBackend.MATH):
        return torch.vmap(lambda own, batch: torch.func.functional_call(model, own, (batch,)))(weights, images)
