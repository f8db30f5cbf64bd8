"""Gives a frozen model's features from a copy that is rebuilt for speed wherever that changes no output."""

import copy
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from fedflower.models.linear_head import LinearHead, as_row
from fedflower.models.matmul import PREFERS_ONEDNN

Change = Callable[[nn.Module, Tensor], None]


class Backbone:
    """Several threads may call it at once."""

    def __init__(self, module: nn.Module, head: LinearHead, input_size: int) -> None:
        self._head, self._seen = head, threading.local()
        like = next(module.parameters())
        images = torch.randn(2, 3, input_size, input_size, generator=torch.Generator().manual_seed(0)).to(like)
        self._module, self._memory_format = module.eval(), torch.contiguous_format
        with torch.no_grad():
            expected = head.features_and_logits(self._module, images)[0]
            for change in (_to_channels_last, _fold_batchnorm, _keep_only_the_class_token, _use_onednn):
                self._try(change, images, expected)
        for name in head.names:
            self._module.get_submodule(name).register_forward_pre_hook(partial(self._record, name))

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        self._module.eval()(images.contiguous(memory_format=self._memory_format))
        return torch.cat([vars(self._seen).pop(name) for name in self._head.names], 1)

    def _record(self, name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        vars(self._seen)[name] = as_row(inputs[0])

    def _try(self, change: Change, images: Tensor, expected: Tensor) -> None:
        """A model may use its layers in any way, so only its outputs can tell whether a change suits it."""
        memory_format = torch.channels_last if change is _to_channels_last else self._memory_format
        images = images.contiguous(memory_format=memory_format)
        try:
            changed = copy.deepcopy(self._module).requires_grad_(False)
            change(changed, images)
            found = self._head.features_and_logits(changed, images)[0]
        except (RuntimeError, AttributeError, IndexError, KeyError, TypeError):
            return
        if found.shape == expected.shape and (found - expected).norm() <= 1e-4 * expected.norm():
            self._module, self._memory_format = changed, memory_format


def _to_channels_last(module: nn.Module, images: Tensor) -> None:
    module.to(memory_format=torch.channels_last)


def _fold_batchnorm(module: nn.Module, images: Tensor) -> None:
    """Each BatchNorm layer that takes a convolution's output moves into that convolution."""
    made_by: dict[int, tuple[str, Tensor]] = {}
    pairs: list[tuple[str, str]] = []

    def note_output(name: str, _: nn.Module, inputs: Any, output: Tensor) -> None:
        made_by[id(output)] = name, output

    def note_input(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        pairs.extend([(made_by[id(inputs[0])][0], name)] if id(inputs[0]) in made_by else [])

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if type(layer) is nn.Conv2d:
                hooks.enter_context(layer.register_forward_hook(partial(note_output, name)))
            elif isinstance(layer, nn.BatchNorm2d) and layer.running_mean is not None:
                hooks.enter_context(layer.register_forward_pre_hook(partial(note_input, name)))
        module(images)
    uses = Counter(name for pair in pairs for name in pair)
    for conv, norm in (pair for pair in pairs if uses[pair[0]] == uses[pair[1]] == 1):
        layers: Any = module.get_submodule(conv), module.get_submodule(norm)
        folded = fuse_conv_bn_eval(*layers)
        module.set_submodule(conv, folded.to(memory_format=torch.channels_last))
        module.set_submodule(norm, getattr(layers[1], "act", nn.Identity()))  # timm's may hold the activation


class _FirstToken(nn.Module):
    """A transformer's last block, where only the class token goes on to the head."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor) -> Tensor:
        block, attention = self.block, self.block.attn
        parts = attention.qkv(block.norm1(tokens)).unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(parts[0, :, :, :1], parts[1], parts[2])
        first = tokens[:, :1] + block.ls1(attention.proj(attended.transpose(1, 2).flatten(2)))
        return first + block.ls2(block.mlp(block.norm2(first)))


def _keep_only_the_class_token(module: Any, images: Tensor) -> None:
    module.blocks[-1] = _FirstToken(module.blocks[-1])


class _OneDnnLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.bias = layer.bias
        self._packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 1024)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self.bias, "none", [], "")


def _use_onednn(module: nn.Module, images: Tensor) -> None:
    if not (PREFERS_ONEDNN and images.is_cpu):
        return
    for name, layer in list(module.named_modules()):
        if type(layer) is nn.Linear and "." in name:
            module.set_submodule(name, _OneDnnLinear(layer))
