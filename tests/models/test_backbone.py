"""Frozen backbones and adapters, on real architectures with random weights."""

import numpy as np
import pytest
import torch
from PIL import Image

from fedflower.analysis.photo_fitting import fitted
from fedflower.data.decode import Decoding, decode
from fedflower.models import backbone
from fedflower.models.adapters import Adapters, is_adapter
from fedflower.models.architectures import Architecture
from fedflower.models.backbone import Backbone
from fedflower.models.matmul import _HAS_ONEDNN
from fedflower.models.network import Network

MODELS = ["resnet18", "efficientnet_b0", "deit_tiny_distilled_patch16_224", "test_vit", "test_convnext", "cnn"]


def built(name):
    torch.manual_seed(0)
    model = (architecture := Architecture(name, 5, 32)).build().eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1), layer.running_var.uniform_(0.5, 2), layer.weight.data.uniform_(0.5, 1)
    return model, architecture


@pytest.mark.parametrize("name", MODELS)
def test_the_head_on_the_fast_features_gives_the_stock_models_logits(name, monkeypatch):
    monkeypatch.setattr(backbone, "PREFERS_ONEDNN", _HAS_ONEDNN)
    (model, architecture), images = built(name), torch.randn(3, 3, 32, 32)
    expected, network = model(images).detach(), Network(model, architecture, False)
    fast = Backbone(model, network.linear_head, 32)
    torch.testing.assert_close(network(fast(images)), expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))
    kinds = {type(layer).__name__ for layer in fast._module.modules()}
    assert not any("BatchNorm" in kind for kind in kinds)
    if name == "test_vit":
        assert {"_FirstToken", *["_OneDnnLinear"] * _HAS_ONEDNN} <= kinds


@pytest.mark.parametrize("name", MODELS)
def test_adapters_merge_into_a_stock_model_and_their_mean_is_exact(name):
    (model, architecture), images = built(name), torch.randn(3, 3, 32, 32, dtype=torch.float64)
    initial = {key: value.clone() for key, value in model.double().state_dict().items()}
    before, network = model(images), Network(model, architecture, False, "cpu", "float64", Adapters(4, 0))
    torch.testing.assert_close(network(images), before)
    states, models = [], []
    for _ in range(2):
        for key, tensor in network.tensors.items():
            tensor.data.normal_(0, 0.01) if is_adapter(key) else None
        models.append({key: array.copy() for key, array in network.arrays().items()})
        states.append(network.stock_state(models[-1], initial))
    after = network(images)
    assert not torch.allclose(after, before)
    torch.testing.assert_close(architecture.with_state(states[1]).eval()(images), after)
    mean = network.stock_state(models[0] | {"weights": (models[0]["weights"] + models[1]["weights"]) / 2}, initial)
    for key, value in mean.items():
        torch.testing.assert_close(value, ((states[0][key] + states[1][key]) / 2).to(value.dtype))


@pytest.mark.parametrize("fit", ["pad", "stretch", "crop"])
@pytest.mark.parametrize("shape", [(32, 32), (200, 301), (97, 40), (9, 20), (500, 3)])
def test_an_exported_model_fits_a_photo_as_pillow_does(fit, shape):
    coarse = np.random.default_rng(0).integers(60, 200, (9, 9, 3), dtype=np.uint8)
    photo = np.array(Image.fromarray(coarse).resize(shape[::-1], Image.Resampling.NEAREST))
    found = 255 * fitted(torch.from_numpy(photo).permute(2, 0, 1)[None] / 255, 32, fit)[0].permute(1, 2, 0)
    np.testing.assert_allclose(found, decode(photo, Decoding(32, fit, "auto")).pixels, atol=1.2)
