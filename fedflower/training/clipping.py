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
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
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
            elif segment.name in gradients:
                squares += torch.linalg.vector_norm(gradients[segment.name].reshape(len(images), -1), dim=1).square()
        factors = (self._limit / (squares.sqrt() + 1e-6)).clamp(max=1).nan_to_num(0)
        for segment, total in zip(self._segments, sums, strict=True):
            if (gradient := gradients.pop(segment.name, None)) is None:
                continue
            gradient = gradient.nan_to_num(0, 0, 0)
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
        tensors, zero, calls = self._network.tensors, images.new_zeros(()), Counter[str]()
        # A ghost's leaf is a zero that is added to its output.
        leaves = {
            name: _for_each(zero.expand(self._ghosts[name]) if name in self._ghosts else tensors[name], len(images))
            for name in (segment.name for segment in self._segments)
        }

        def one_image(own: Tensors, image: Tensor) -> tuple[Tensor, Tensors]:
            inputs: Tensors = {}

            def tap(name: str, _: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
                calls[name] += 1
                inputs[name] = given[0].detach()
                return output + own[name] if calls[name] == 1 else output

            weights = own | {name: tensors[name].detach() for name in self._ghosts}
            return self._logits(weights, image, dict.fromkeys(self._ghosts, tap)), inputs

        logits, inputs = _by_image(one_image, leaves, images)
        if any(calls[name] != 1 for name in self._ghosts):  # the model has taken another way than for the blank
            self._ghosts = {name: shape for name, shape in self._ghosts.items() if calls[name] == 1}
            return self._differentiate(images, labels)
        loss = functional.cross_entropy(logits, labels, reduction="sum")
        found = zip(leaves, torch.autograd.grad(loss, list(leaves.values()), allow_unused=True), strict=True)
        gradients = {name: gradient for name, gradient in found if gradient is not None}
        return gradients, {name: given for name, given in inputs.items() if name in gradients}

    def _find_ghosts(self, blank: Tensor) -> dict[str, torch.Size]:
        """The weights that serve only one call of their layer, and whose gradient is larger than its ghost."""
        leaves = {segment.name: _for_each(self._network.tensors[segment.name], 1) for segment in self._segments}
        shapes: dict[str, torch.Size] = {}

        def note(name: str, _: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
            weight = self._network.tensors[name]
            positions = output.numel() // len(weight)
            if given and 2 * positions**2 < weight.numel():
                shapes[name] = output.shape

        hooks = {name: note for name in leaves if name.endswith(".weight") and _is_a_product(self._layer(name))}
        uses = _uses_of_leaves(_by_image(partial(self._logits, hooks=hooks), leaves, blank))
        return {name: shape for name, shape in shapes.items() if uses[id(leaves[name])] == 1}

    def _logits(self, weights: Tensors, image: Tensor, hooks: Mapping[str, Hook]) -> Tensor:
        network = self._network
        if image.ndim == 1 and network.linear_head:
            return network.linear_head.logits(image[None], weights)[0]
        with ExitStack() as stack:
            for name, hook in hooks.items():
                stack.enter_context(self._layer(name).register_forward_hook(partial(hook, name), prepend=True))
            return all_outputs(functional_call(network.module, weights, (image[None],)))[0][0]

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


def _by_image(function: Callable[[Tensors, Tensor], Any], leaves: Tensors, images: Tensor) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # pooling only relabels its strides
        return vmap(function, randomness="different")(leaves, images)


def _for_each(tensor: Tensor, images: int) -> Tensor:
    """A leaf that takes a gradient for each image, and no memory."""
    return tensor.detach().expand(images, *tensor.shape).requires_grad_()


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
