"""The clipped sum, against a loop that takes each image's gradient with plain autograd."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedflower.config import Config
from fedflower.models.architectures import Architecture
from fedflower.training.clipping import Clipper, ghost_squares
from fedflower.training.trainer import network_for, set_training_mode
from tests.support import models


class Awkward(nn.Module):
    """Odd kernels, a weight with a second use, a layer that sees no image, an unused one, and a mean over the batch."""

    def __init__(self):
        super().__init__()
        self.odd = nn.Conv2d(3, 40, (3, 2), stride=(4, 3), padding=(2, 1), dilation=(2, 3))
        self.grouped, self.same = nn.Conv2d(40, 40, 2, groups=2), nn.Conv2d(40, 40, 3, padding="same")
        self.shared, self.constant, self.unused, self.head = (nn.Linear(40, width) for width in (40, 40, 40, 10))

    def forward(self, images):
        features = self.same(self.grouped(self.odd(images).relu_())).mean((2, 3))
        features = self.shared(features + features.mean(0)).tanh() @ self.shared.weight
        self.unused(features)
        return self.head(features + self.constant(torch.ones(40, dtype=images.dtype)))


def awkward(num_classes):
    return Awkward()


def network_of(model, size, fast=False, **settings):
    torch.manual_seed(0)
    config, architecture = Config.parse({"precision": "float64", **settings}), Architecture(model, 10, size)
    network = network_for(config, architecture.build(), architecture, fast, "cpu")
    set_training_mode(config, network)
    return network


def batch(network, count=3):
    size = network.architecture.input_size
    images = torch.randn(count, size, size, 3, dtype=torch.float64).permute(0, 3, 1, 2)
    return images if network.fast else images.contiguous(), torch.arange(count)


def trained(network):
    return [each for each in network.parameters if network.tensors[each.name].requires_grad]


def each_gradient(network, images, labels):
    segments, rows = trained(network), []
    for image, label in zip(images, labels, strict=True):
        loss = functional.cross_entropy(network(image[None]), label[None])
        found = torch.autograd.grad(loss, [network.tensors[each.name] for each in segments], materialize_grads=True)
        rows.append(torch.cat([each.flattened(gradient) for each, gradient in zip(segments, found, strict=True)]))
    return torch.stack(rows)


def clipped_sum(network, images, labels, limit):
    sums = [network.flat.new_zeros(each.shape.numel()) for each in trained(network)]
    clipper = Clipper(network, trained(network), images.new_zeros(1, *images.shape[1:]), limit)
    clipper.add(images, labels, sums)
    return torch.cat(sums), clipper.bytes_per_image / (8 * sum(map(len, sums)))


@pytest.mark.parametrize(
    ("model", "size", "options", "most_formed"),
    [
        ("resnet18-gn", 32, {"fast": True}, 0.005),
        ("resnet18-gn", 40, {}, 0.002),
        ("resnet18-gn", 32, {"train-only": "lora"}, 1),
        ("cnn", 8, {"fast": True}, 0.15),  # it calls its convolutions only for the blank, whose layout differs
        (f"{models.__name__}:torchvision_vit", 32, {"train-only": "lora"}, 1),  # its attention has a way for inference
        (f"{__name__}:awkward", 8, {}, 0.9),
        *((f"{models.__name__}:{name}", 32, {}, 0.9) for name in ("distilled", "torchvision_vit", "swin")),
        *((f"{models.__name__}:{name}", 8, {}, 0.2) for name in ("tied", "normed_head", "Auxiliary")),
    ],
)
def test_the_sum_is_that_of_each_images_clipped_gradient(model, size, options, most_formed):
    network = network_of(model, size, **options)
    if "swin" in model:
        network.module.eval()  # it drops paths at random
    gradients = each_gradient(network, *(given := batch(network)))
    norms = gradients.norm(dim=1)
    limit = float(norms.median())
    found, formed = clipped_sum(network, *given, limit)
    expected = (limit / (norms + 1e-6)).clamp(max=1) @ gradients
    assert (found - expected).norm() < 1e-10 * expected.norm()
    assert formed <= most_formed


@pytest.mark.parametrize("spoilt", [torch.nan, torch.inf, 1e200])
def test_an_image_whose_gradient_overflows_adds_nothing(spoilt):
    network = network_of(f"{models.__name__}:as_wide_as_its_head", 8)
    images, labels = batch(network)
    images[2, 0, :4] = spoilt
    found, without = (clipped_sum(network, images[:count], labels[:count], 0.1)[0] for count in (3, 2))
    assert without.norm() > 0.05
    torch.testing.assert_close(found, without, atol=1e-12, rtol=0)


def test_a_ghost_norm_is_never_too_small_where_its_terms_cancel():
    torch.manual_seed(0)
    # Blank images give equal patches, and GroupNorm gives gradients that add up to nothing.
    inputs = torch.randn(200, 1, 576) + 1e-4 * torch.randn(200, 16, 576)
    gradients = torch.randn(200, 16, 64)
    gradients -= gradients.mean(1, keepdim=True)
    exact = (gradients.double().mT @ inputs.double()).square().sum((1, 2))
    assert ((inputs @ inputs.mT * (gradients @ gradients.mT)).sum((1, 2)) < exact / 2).any()
    assert (ghost_squares(inputs, gradients) >= exact).all()
