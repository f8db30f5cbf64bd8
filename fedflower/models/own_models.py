"""A user's model, made to take RGB images and to return its logits alone.

Hooks do that. Unlike a wrapper, they leave the names of the weights as they are.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedflower.base.errors import InputError
from fedflower.base.plugins import load_object
from fedflower.models.outputs import all_outputs
from fedflower.models.tracing import SHAPE_ERRORS, blank_images


def build_own(spec: str, num_classes: int, input_size: int) -> nn.Module:
    function = load_object(spec, "model")
    try:
        model = _call_with_classes(function, num_classes)
    except Exception as error:
        raise InputError(f"model = {spec!r}: calling it with the number of classes raised {error!r}") from None
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise InputError(f"model = {spec!r} must return a torch.nn.Module that has parameters.")
    modes = [(module, module.training) for module in model.modules()]
    _add_hooks(model.eval(), num_classes, input_size)
    for module, mode in modes:
        module.training = mode
    return model


def _add_hooks(model: nn.Module, num_classes: int, input_size: int) -> None:
    if (output := _output_for(model, blank_images(model, input_size))) is None:
        output = _output_for(model, blank_images(model, input_size, channels=1))
        # If the size is wrong too, the first convolution tells, so that the refusal can be about the size.
        first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
        if output is not None or (first is not None and first.in_channels == 1):
            model.register_forward_pre_hook(_to_grey)
    logits = [at for at, tensor in enumerate(all_outputs(output)) if tensor.shape == (1, num_classes)]
    if not isinstance(output, Tensor) and len(logits) == 1:
        model.register_forward_hook(partial(_one_output, logits[0]))


def takes_grey(model: nn.Module) -> bool:
    return _to_grey in model._forward_pre_hooks.values()


def _call_with_classes(function: Callable[..., object], num_classes: int) -> object:
    """torchvision's builders take only keywords, and would read a bare number as `pretrained`."""
    try:
        inspect.signature(function).bind_partial(num_classes)
    except TypeError:
        return function(num_classes=num_classes)
    return function(num_classes)


def _output_for(model: nn.Module, image: Tensor) -> Any:
    """The output, or None if the model fails, or takes the channels for a batch, as `view(-1, 784)` does."""
    with suppress(*SHAPE_ERRORS), torch.no_grad():
        output = model(image)
        if any(tensor.shape[:1] == (1,) for tensor in all_outputs(output)):
            return output
    return None


def _to_grey(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0].mean(1, keepdim=True), *inputs[1:])


def _one_output(position: int, _: nn.Module, inputs: Any, output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else all_outputs(output)[position]
