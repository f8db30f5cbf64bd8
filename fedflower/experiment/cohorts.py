"""Which runs can train their clients in cohorts, and what a cohort needs."""

import torch
from torch import Tensor

from fedflower.config import Config
from fedflower.models.network import Network
from fedflower.models.stacked import why_not_stackable
from fedflower.rules import rule_of
from fedflower.strategies import Traits

_ROWS_PER_CLIENT = 10  # weights, gradients in pieces and whole, moments, and what a rule keeps


def why_one_at_a_time(config: Config, network: Network, traits: Traits) -> str:
    """The reason is empty where cohorts serve the run."""
    if traits.sequential:
        return "each client starts from the model of the one before"
    if traits.pools_data:
        return "one client holds all the images"
    if config.dp_level == "image":
        return "dp-level = image clips the gradient of each image by itself"
    if config.train_only != "all":
        return f"train-only = {config.train_only} leaves weights frozen"
    if not (rule := rule_of(config, traits)).trains_cohorts:
        name = rule.__name__ if traits.has_own_rule else f"local-rule = {config.local_rule}"
        return f"{name} has no step for a cohort"
    return why_not_stackable(network)


def bytes_per_client(network: Network, batch_size: int) -> float:
    """What each client of a cohort adds to the memory of the device that trains it."""
    return _ROWS_PER_CLIENT * network.flat.nbytes + 2.5 * batch_size * activation_bytes(network)


def activation_bytes(network: Network) -> float:
    """What the backward pass keeps per image, found by watching one forward pass."""
    saved = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    size = network.architecture.input_size
    network.module.eval()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        network(network.flat.new_zeros(1, size, size, 3).permute(0, 3, 1, 2))
    saved.pop(network.flat.untyped_storage().data_ptr(), None)
    return max(1, sum(saved.values()))
