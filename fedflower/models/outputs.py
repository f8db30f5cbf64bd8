"""What a model returns while it trains, and which of its layers give that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


def all_outputs(output: Any) -> list[Tensor]:
    """The logits, then any auxiliary outputs, such as GoogLeNet returns in training mode."""
    if isinstance(output, Tensor):
        return [output]
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else ()
    return [tensor for part in parts for tensor in all_outputs(part)]


def class_layers(model: nn.Module, num_classes: int) -> dict[str, nn.Module]:
    """The layers that are as wide as a head. A hidden one may be so by chance."""
    widths = {nn.Linear: "out_features", nn.Conv2d: "out_channels"}
    return {
        name: module
        for name, module in model.named_modules()
        if any(isinstance(module, kind) and getattr(module, width) == num_classes for kind, width in widths.items())
    }


@dataclass(frozen=True)
class TrainingOutput:
    shape: tuple[int, ...]
    heads: tuple[str, ...]
    """The layers of one number per class that lead to it through no other layer."""


def training_outputs(model: nn.Module, images: Tensor, num_classes: int) -> list[TrainingOutput]:
    """Found in a pass in which every layer cuts the gradient off from those before it. The model stays as it was."""
    candidates = {module: name for name, module in class_layers(model, num_classes).items()}
    leaves: list[tuple[str, Tensor]] = []

    def cut(module: nn.Module, _: Any, output: Tensor) -> Tensor:
        if module not in candidates:
            return output.detach()
        leaves.append((candidates[module], leaf := output.detach().requires_grad_()))
        return leaf.clone()  # the model may go on in place

    def described(output: Tensor) -> TrainingOutput:
        if not (leaves and output.requires_grad):
            return TrainingOutput(tuple(output.shape), ())
        found = torch.autograd.grad(output.sum(), [leaf for _, leaf in leaves], allow_unused=True, retain_graph=True)
        reached = (name for (name, _), gradient in zip(leaves, found, strict=True) if gradient is not None)
        return TrainingOutput(tuple(output.shape), tuple(reached))

    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    hooks = [layer.register_forward_hook(cut) for layer in layers]
    state, was_training = model.state_dict(), model.training
    statistics = {name: buffer.clone() for name, buffer in model.named_buffers() if name in state}
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            return [described(output) for output in all_outputs(model.train()(images))]
    finally:
        for hook in hooks:
            hook.remove()
        model.train(was_training)
        for name, value in statistics.items():
            model.get_buffer(name).detach().copy_(value)
