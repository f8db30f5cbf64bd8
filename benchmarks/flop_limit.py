"""How fast a core could do the useful work of training, at best."""

import time

import torch
from torch import nn

from fedflower.models.architectures import Architecture
from fedflower.models.matmul import times_transposed


def peak_flops() -> float:
    """The best float32 matrix product on one core."""
    torch.set_num_threads(1)
    matrix, best = torch.randn(1024, 1024), float("inf")
    for multiply in (times_transposed, torch.mm) * 15:
        began = time.perf_counter()
        multiply(matrix, matrix)
        best = min(best, time.perf_counter() - began)
    return 2 * 1024**3 / best


def useful_flops(model: str) -> float:
    """Per trained 32x32 image: forward, and both gradients, without any product that has padding for a factor."""
    architecture, total = Architecture(model, 10, 32), 0.0
    for index, call in enumerate(architecture.trace(architecture.build())):
        layer, products = call.module, call.module.weight.numel()
        if isinstance(layer, nn.Conv2d):
            image, kernel = torch.ones(1, 1, *call.input_shape[2:]), torch.ones(1, 1, *layer.kernel_size)
            live_pairs = float(nn.functional.conv2d(image, kernel, None, layer.stride, layer.padding).sum())
            products = live_pairs * layer.in_channels * layer.out_channels
        total += 2 * products * (3 if index else 2)  # the images need no gradient
    return total
