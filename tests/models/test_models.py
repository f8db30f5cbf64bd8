import copy

import pytest
import timm
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.models import matmul
from fedflower.models.architectures import Architecture
from fedflower.models.lenet import LeNet
from fedflower.models.network import Network
from fedflower.models.tap_conv import TapConv
from tests.support.experiments import prepare
from tests.support.real_flower import environment, fedflower

pairs = st.tuples(st.integers(1, 4), st.integers(1, 4))


@given(pairs, pairs, st.integers(1, 2), st.integers(0, 2), st.integers(1, 2), st.booleans(), st.sampled_from([1, 21]))
def test_tap_conv_equals_the_convolution(size, kernel, stride, padding, dilation, bias, batch):
    assume(all(side + 2 * padding > dilation * (taps - 1) for side, taps in zip(size, kernel, strict=True)))
    torch.manual_seed(0)
    conv = nn.Conv2d(3, 4, kernel, stride, padding, dilation, bias=bias)
    assume(
        nn.functional.conv2d(torch.ones(1, 1, *size), torch.ones(1, 1, *kernel), None, stride, padding, dilation).any()
    )
    images = torch.randn(batch, 3, *size, requires_grad=True)
    expected = conv(images)
    fast = TapConv(conv, size, tuple(expected.shape[2:]))
    found, upstream = fast(images), torch.randn_like(expected)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)

    image_gradient, weight_gradient = torch.autograd.grad(found, [images, fast.weight], upstream)
    kernel_gradient = fast.stock_weight(weight_gradient, None, conv.weight.detach())
    stock_gradients = list(torch.autograd.grad(expected, [images, conv.weight], upstream))
    torch.testing.assert_close([image_gradient, kernel_gradient], stock_gradients, atol=1e-4, rtol=1e-4)
    assert sum(p.square().sum() for p in fast.parameters()).item() == pytest.approx(
        sum(p.square().sum() for p in conv.parameters()).item(), rel=1e-5
    )


def test_resnet18_shrinks_to_its_live_weights_and_exports_unchanged():
    experiment = prepare(model="resnet18-gn", input_size=32)
    assert sum(value.numel() for value in experiment.initial_state.values()) == 11_181_642
    # Three 512x512 convolutions use 1 tap of 9, and the 256x512 one uses 4.
    dormant = 3 * 512 * 512 * 8 + 256 * 512 * 5
    assert sum(p.numel() for p in experiment.network.module.parameters()) == 11_181_642 - dormant + 4
    exported = experiment.network.stock_state(experiment.first_model, experiment.initial_state)
    torch.testing.assert_close(exported, experiment.initial_state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "parameters", "width"), [("vit-small", 21_669_514, 384), ("resnet50", 23_528_522, 2048)]
)
def test_the_second_papers_models_have_its_sizes_and_give_features(name, parameters, width):
    architecture = Architecture.of(Config.parse({"model": name}), 10, 32)
    stock = architecture.build().eval()
    assert (sum(p.numel() for p in stock.parameters()), architecture.input_size) == (parameters, 224)
    images = torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        expected = stock.forward_head(stock.forward_features(images), pre_logits=True), stock(images)
        found = Network(copy.deepcopy(stock), architecture, fast=True).features_and_logits(images)
    assert found[0].shape == (1, width)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("size", [4, 8, 27, 28, 32, 64])
def test_cnn_takes_any_size(size):
    assert Architecture("cnn", 7, size).build()(torch.zeros(2, 3, size, size)).shape == (2, 7)


@pytest.mark.parametrize(
    ("settings", "is_fast"),
    [
        ({}, True),
        ({"fast_path": False}, False),
        ({"model": "tests.support.plugins:UsesView"}, False),
        ({"local_rule": "fedprox", "optimizer": "adamw"}, False),
        ({"local_rule": "moon", "optimizer": "adamw"}, True),
    ],
)
def test_the_fast_path_is_used_only_where_it_is_exact(settings, is_fast):
    assert prepare(**settings).network.fast == is_fast


def test_local_weights_load_under_a_new_head(tmp_path):
    published = timm.create_model("test_resnet", num_classes=1000).state_dict()
    save_file(published, tmp_path / "w.safetensors")
    state = prepare(model="test_resnet", input_size=32, init_weights=str(tmp_path / "w.safetensors")).initial_state
    assert state["fc.weight"].shape[0] == 10
    assert all(torch.equal(state[key], value) for key, value in published.items() if not key.startswith("fc."))
    with pytest.raises(InputError, match=r"w\.safetensors does not fit model = 'cnn': it lacks"):
        prepare(init_weights=str(tmp_path / "w.safetensors"))


def test_moons_projection_head_gives_the_features():
    network = prepare(local_rule="moon", moon_projection=24).network
    assert [part.shape for part in network.features_and_logits(torch.zeros(2, 3, 8, 8))] == [(2, 24), (2, 10)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "resnet18gn"}, "Did you mean 'resnet18-gn'"),
        ({"model": "resnet50.a1_in2k"}, "Did you mean 'resnet50.a1_in1k'"),
        ({"model": "tests.support.plugins:perceptorn"}, "Did you mean 'perceptron'"),
        ({"model": "tests.support.plugins:wrong_outputs"}, r"must return \(1, 10\)"),
        ({"model": "tests.support.plugins:perceptron", "input_size": 9}, "Change input-size"),
        ({"init_weights": __file__}, "as a safetensors state dict"),
        ({"local_rule": "mon"}, "Did you mean 'moon'"),
        ({"local_rule": "tests.support.plugins:perceptron"}, "must be a subclass"),
        ({"local_rule": "fedbn"}, "needs BatchNorm"),
        ({"local_rule": "fedala", "fedala_layers": 0}, "fedala-layers = 0"),
        ({"local_rule": "fedala", "fedala_layers": 6}, "has 5 modules"),
        ({"model": "tests.support.plugins:with_batchnorm", "batch_size": 1}, "batch-size = 1"),
    ],
)
def test_bad_models_and_rules_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        prepare(**settings)


@pytest.mark.slow
def test_weights_that_cannot_be_downloaded_are_refused(tmp_path):
    offline = environment(HF_HUB_OFFLINE=1, HF_HOME=tmp_path, HF_HUB_CACHE=tmp_path)
    done = fedflower("plan", "--set", "model=vit-small", env=offline)
    assert done.returncode == 2
    assert "Cannot download timm/vit_small_patch16_224.augreg_in1k" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("size", [8, 32, 64])
def test_widening_lenet_changes_no_output_or_gradient(size):
    torch.manual_seed(0)
    model, images = LeNet(10, size).double().train(), torch.randn(3, 3, size, size, dtype=torch.float64)
    results = []
    for layout in (torch.contiguous_format, torch.channels_last):
        logits = model(images.contiguous(memory_format=layout))
        results.append([logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))])
    torch.testing.assert_close(*results)


@pytest.mark.skipif(not matmul._HAS_ONEDNN, reason="this PyTorch has no oneDNN")
def test_onednn_products_equal_the_default_ones_on_any_processor(monkeypatch):
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", True)
    torch.manual_seed(0)
    operands = [torch.randn(shape, requires_grad=True) for shape in ((5, 12), (7, 12))]
    results = []
    for linear in (matmul.linear, torch.nn.functional.linear):
        outputs = linear(*operands)
        results.append([outputs, *torch.autograd.grad(outputs.square().sum(), operands)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
