"""How fast a machine passes images through a model, before it has that model's weights."""

import time

import torch

from fedflower.models.architectures import Architecture

TRAINING_FACTOR = 3.5
"""A step costs about so many forward passes."""
_PIXELS_AT_ONCE = {"cpu": 2 * 224**2, "cuda": 64 * 224**2}


@torch.no_grad()
def forward_seconds(architecture: Architecture, device: torch.device) -> float:
    """The seconds for each image."""
    size = architecture.input_size
    count = min(256, max(2, _PIXELS_AT_ONCE["cpu" if device.type == "cpu" else "cuda"] // size**2))
    model, images = architecture.build().eval().to(device), torch.zeros(count, 3, size, size, device=device)
    model(images).cpu()
    began = time.perf_counter()
    model(images).cpu()
    return (time.perf_counter() - began) / count
