"""LoRA with one factor frozen: a layer's weight is W + up @ down, and only `up` trains.

From "Improving LoRA in Privacy-preserving Federated Learning" (Sun, Li, Li and Ding). The weight is then linear in what
trains, so a mean of adapters is the adapter of the mean, and mixing, codecs and noise need no special case.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflower.base.seeds import generator
from fedflower.models.tracing import Call

UP = "lora_up"
_RANKS = (64, 32, 16, 8, 4, 2, 1)
_SHARE_OF_THE_MODEL = 0.04


@dataclass(frozen=True)
class Adapters:
    rank: int
    """0 is the largest usual rank at which the adapters are a small share of the model."""
    seed: int

    def add_to(self, module: nn.Module, calls: list[Call], heads: Collection[str]) -> None:
        """Adapts each plain linear layer and convolution that the model calls, apart from its heads."""
        owners = [id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False)]
        layers: dict[str, Any] = {call.name: call.module for call in calls if call.name not in heads}
        layers = {
            name: layer
            for name, layer in layers.items()
            if is_plain_layer(layer) and owners.count(id(layer.weight)) == 1
        }
        room = _SHARE_OF_THE_MODEL * sum(parameter.numel() for parameter in module.parameters())
        outputs = sum(len(layer.weight) for layer in layers.values())
        rank = self.rank or next((rank for rank in _RANKS if rank * outputs <= room), 1)
        for number, layer in enumerate(layers.values()):
            width, *inputs = layer.weight.shape
            shape = min(rank, math.prod(inputs)), *inputs
            # Raw bits, since numpy may change how it draws from a distribution, and a resumed run needs these again.
            bits = generator(self.seed, "lora", number).bit_generator.random_raw(shape) >> np.uint64(63)
            down = torch.from_numpy((2.0 * bits - 1) / math.sqrt(shape[0])).to(layer.weight)
            layer.register_buffer("lora_down", down, persistent=False)
            layer.register_parameter(UP, nn.Parameter(layer.weight.new_zeros(width, shape[0])))
            layer.register_forward_hook(_adapted)


def is_adapter(name: str) -> bool:
    return name.rpartition(".")[2] == UP


def merged(module: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of the adapted layers, with the adapters of `state` in them."""
    weights = {}
    for name in filter(is_adapter, state):
        owner = name.rpartition(".")[0]
        weight, down = state[f"{owner}.weight"], module.get_buffer(f"{owner}.lora_down").cpu()
        change = state[name].double() @ down.flatten(1).double()
        weights[f"{owner}.weight"] = (weight + change.view(weight.shape)).to(weight.dtype)
    return weights


def is_plain_layer(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or (
        type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"
    )


def _adapted(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if layer.lora_down.ndim == 2:
        return output + functional.linear(functional.linear(inputs[0], layer.lora_down), layer.lora_up)
    narrow = functional.conv2d(inputs[0], layer.lora_down, None, layer.stride, layer.padding, layer.dilation)
    return output + functional.conv2d(narrow, layer.lora_up[:, :, None, None])
