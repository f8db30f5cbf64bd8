"""The sum of single images' clipped gradients, mostly without forming those.

A linear layer's gradient for one image is G^T A, where A has the inputs at each position, and G the outputs' gradients.
Its squared norm is the sum of (A A^T) * (G G^T), which is far smaller where positions are few. That is ghost clipping,
from "Large Language Models Can Be Strong Differentially Private Learners" (Li et al.). A convolution is such a layer
on its patches. All other weights get a gradient for each image.

Each image goes through the model by itself, under `vmap`, so no model can make one image's share depend on another.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional

from fedflower.models.adapters import is_plain_layer
from fedflower.models.matmul import times_transposed
from fedflower.models.network import Network, Segment
from fedflower.models.outputs import all_outputs
from fedflower.models.tap_conv import TapConv

# The terms of a ghost norm can cancel. With this many roundings of their size added, it is never too small.
_ROUNDINGS = 16

Tensors = dict[str, Tensor]
Hook = Callable[[str, nn.Module, tuple[Tensor, ...], Tensor], Tensor | None]


class Clipper:
    """Serves `segments` of a network that is in training mode. `blank` is a batch of one input, which it may run."""

    def __init__(self, network: Network, segments: Sequence[Segment], blank: Tensor, limit: float) -> None:
        self._network, self._segments, self._limit = network, segments, limit
        self._ghosts = self._find_ghosts(blank if network.fast else blank.contiguous())
        """For each weight that gets no gradient per image, the shape of its layer's output."""

    @property
    def bytes_per_image(self) -> int:
        """Of the gradients that it does form."""
        formed = (segment.shape.numel() for segment in self._segments if segment.name not in self._ghosts)
        return sum(formed) * self._network.flat.element_size()

    def add(self, images: Tensor, labels: Tensor, sums: Sequence[Tensor]) -> None:
        """Adds to a flat sum for each segment. An image whose gradient overflows adds nothing, as a NaN would show."""
        gradients, inputs = self._differentiate(images if self._network.fast else images.contiguous(), labels)
        squares = images.new_zeros(len(images))
        for segment in self._segments:
            if segment.name in inputs:
                squares += ghost_squares(*self._rows(segment, inputs[segment.name], gradients[segment.name]))
            else:
                squares += torch.linalg.vector_norm(gradients[segment.name].reshape(len(images), -1), dim=1).square()
        factors = (self._limit / (squares.sqrt() + 1e-6)).clamp(max=1).nan_to_num(0)
        for segment, total in zip(self._segments, sums, strict=True):
            gradient = gradients.pop(segment.name).nan_to_num(0, 0, 0)
            if segment.name in inputs:
                patches, rows = self._rows(segment, inputs.pop(segment.name).nan_to_num(0, 0, 0), gradient)
                weighted = (rows * factors[:, None, None]).flatten(0, 1)
                summed = times_transposed(weighted.t(), patches.flatten(0, 1).t())
                if len(segment.shape) == 4:
                    summed = summed.view(len(summed), *segment.shape[2:], -1).permute(0, 3, 1, 2)
            else:
                summed = torch.tensordot(factors, gradient, 1)
            total += segment.flattened(summed)

    def _differentiate(self, images: Tensor, labels: Tensor) -> tuple[Tensors, Tensors]:
        """By image: the gradient of each weight, or of a ghost's output, and each ghost's input."""
        tensors, calls = self._network.tensors, Counter[str]()
        weights = {segment.name: tensors[segment.name].detach() for segment in self._segments}
        # The gradient of a ghost's output is that of a zero which is added to it.
        zeros = {name: images.new_zeros(()).expand(shape) for name, shape in self._ghosts.items()}

        def loss(own: Tensors, image: Tensor, label: Tensor) -> tuple[Tensor, Tensors]:
            inputs: Tensors = {}

            def tap(name: str, _: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
                calls[name] += 1
                inputs[name] = given[0]
                return output + own[name] if calls[name] == 1 else output

            held = own | {name: weights[name] for name in zeros}
            logits = self._logits(held, image[None], dict.fromkeys(zeros, tap))
            return functional.cross_entropy(logits, label[None]), inputs

        by_image = vmap(grad(loss, has_aux=True), in_dims=(None, 0, 0), randomness="different")
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # pooling only relabels its strides
            found = by_image(weights | zeros, images, labels)
        if any(calls[name] != 1 for name in zeros):  # the model has taken another way than for the blank
            self._ghosts = {name: shape for name, shape in self._ghosts.items() if calls[name] == 1}
            return self._differentiate(images, labels)
        return found

    def _find_ghosts(self, blank: Tensor) -> dict[str, torch.Size]:
        """The weights that serve only one call of their layer, and whose gradient is larger than its ghost."""
        leaves = {segment.name: self._network.tensors[segment.name] for segment in self._segments}
        shapes: dict[str, torch.Size] = {}

        def note(name: str, _: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
            weight = self._network.tensors[name]
            positions = output.numel() // len(weight)
            if given and 2 * positions**2 < weight.numel():
                shapes[name] = output.shape

        hooks = {name: note for name in leaves if name.endswith(".weight") and _is_a_product(self._layer(name))}
        uses = _uses_of_leaves(self._logits(leaves, blank, hooks))
        return {name: shape for name, shape in shapes.items() if uses[id(leaves[name])] == 1}

    def _logits(self, weights: Tensors, images: Tensor, hooks: Mapping[str, Hook]) -> Tensor:
        network = self._network
        if images.ndim == 2 and network.linear_head:
            return network.linear_head.logits(images, weights)
        with ExitStack() as stack:
            for name, hook in hooks.items():
                stack.enter_context(self._layer(name).register_forward_hook(partial(hook, name), prepend=True))
            return all_outputs(functional_call(network.module, weights, (images,)))[0]

    def _rows(self, segment: Segment, inputs: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """A and G, each as (images, positions, width)."""
        layer, images = self._layer(segment.name), len(inputs)
        if not isinstance(layer, nn.Linear):
            maps = inputs.reshape(-1, *inputs.shape[-3:])
            inputs = layer.patches(maps) if isinstance(layer, TapConv) else _patches(cast(nn.Conv2d, layer), maps)
            gradient = gradient.movedim(-3, -1)
        return inputs.reshape(images, -1, segment.shape[1:].numel()), gradient.reshape(images, -1, segment.shape[0])

    def _layer(self, weight_name: str) -> nn.Module:
        return self._network.module.get_submodule(weight_name.rpartition(".")[0])


def ghost_squares(inputs: Tensor, gradients: Tensor) -> Tensor:
    """Each image's squared norm of gradients^T inputs, rounded up."""
    terms = torch.bmm(inputs, inputs.mT).mul_(torch.bmm(gradients, gradients.mT))
    largest = terms.diagonal(dim1=1, dim2=2).sqrt().sum(1).square()
    return terms.sum((1, 2)).clamp(min=0) + _ROUNDINGS * torch.finfo(terms.dtype).eps * largest


def _is_a_product(layer: nn.Module) -> bool:
    return isinstance(layer, TapConv) or (is_plain_layer(layer) and not isinstance(getattr(layer, "padding", 0), str))


def _patches(layer: nn.Conv2d, maps: Tensor) -> Tensor:
    """A view as (images, rows, columns, kernel rows, kernel columns, channels). `unfold` goes image by image."""
    above, left = cast(tuple[int, int], layer.padding)
    patches = functional.pad(maps.permute(0, 2, 3, 1), (0, 0, left, left, above, above))
    for axis, size, stride, gap in zip((1, 2), layer.kernel_size, layer.stride, layer.dilation, strict=True):
        patches = patches.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
    return patches.movedim(3, -1)


def _uses_of_leaves(output: Tensor) -> Counter[int]:
    """How many operations take each leaf that `output` depends on, by the leaf's id."""
    uses, waiting, seen = Counter[int](), [output.grad_fn] if output.grad_fn else [], set()
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if (leaf := getattr(node, "variable", None)) is not None:
                uses[id(leaf)] += 1
            elif node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return uses
