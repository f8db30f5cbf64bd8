"""Learn a model's structure by running it once."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

SHAPE_ERRORS = (RuntimeError, AssertionError, ValueError)


@dataclass(frozen=True)
class Call:
    name: str
    module: nn.Module
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]


def blank_images(model: nn.Module, size: int, count: int = 1, channels: int = 3) -> Tensor:
    return torch.zeros(count, channels, size, size, dtype=next(model.parameters()).dtype)


def trace(model: nn.Module, images: Tensor) -> tuple[list[Call], Tensor]:
    """The calls of convolutions and linear layers in order, and the model's output, in evaluation mode."""
    calls: list[Call] = []
    names = {module: name for name, module in model.named_modules() if isinstance(module, nn.Conv2d | nn.Linear)}

    def record(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs:
            calls.append(Call(names[module], module, tuple(inputs[0].shape), tuple(output.shape)))  # type: ignore[index]

    hooks = [module.register_forward_hook(record) for module in names]
    try:
        with torch.no_grad():
            return calls, model.eval()(images)
    finally:
        for hook in hooks:
            hook.remove()
