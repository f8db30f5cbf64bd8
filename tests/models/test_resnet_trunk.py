"""The ResNet's own backward pass against autograd's."""

import pytest
import torch

from fedflower.experiment.worker import Worker
from fedflower.models.architectures import Architecture
from fedflower.models.network import Network
from tests.support.experiments import prepare


@pytest.mark.parametrize(("size", "batch"), [(32, 10), (32, 1), (8, 3), pytest.param(40, 2, marks=pytest.mark.slow)])
def test_it_changes_no_bit_of_any_gradient(size, batch):
    torch.manual_seed(0)
    architecture = Architecture("resnet18-gn", 10, size)
    network = Network(architecture.build(), architecture, fast=True)
    images, labels = torch.randn(batch, size, size, 3).permute(0, 3, 1, 2), torch.arange(batch)
    images[0, :, : size // 2] = 0  # a flat half makes ties in the pooling
    calls, found = [], []
    network.module.train().layer2.register_forward_hook(lambda *_: calls.append(1))
    for skips in (False, True):
        network.skip_autograd(skips)
        loss = torch.nn.functional.cross_entropy(network(images), labels)
        found.append([loss, *torch.autograd.grad(loss, list(network.tensors.values()), materialize_grads=True)])
    assert len(calls) == 1
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_a_users_rule_keeps_all_of_autograd():
    experiment = prepare(**{"model": "resnet18-gn", "local-rule": "label_smoothing:LabelSmoothing"})
    network = Worker(experiment.config, experiment.network, experiment.inputs.dataset, [0] * 3, [1] * 3).network
    network.module.train()
    images = torch.rand(2, 8, 8, 3).permute(0, 3, 1, 2).requires_grad_()
    assert torch.autograd.grad(network(images).square().sum(), images)[0].any()
