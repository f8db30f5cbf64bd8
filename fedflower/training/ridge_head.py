"""Puts a head that was fitted in closed form into a model."""

import numpy as np
import torch

from fedflower.models.network import Network
from fedflower.strategies import Model


def with_head(network: Network, model: Model, head: np.ndarray) -> Model:
    """`head` has a column per class. The network is left with the new model."""
    layers = network.linear_head
    assert layers is not None
    network.load(model)
    parts = torch.from_numpy(head.T * len(layers.names)).split(list(layers.widths), 1)
    for name, part in zip(layers.names, parts, strict=True):
        weight = network.tensors[f"{name}.weight"].detach()
        weight.copy_(part.reshape(weight.shape))
        network.tensors.get(f"{name}.bias", weight[:0]).detach().zero_()
    return model | {"weights": network.arrays()["weights"].copy()}
