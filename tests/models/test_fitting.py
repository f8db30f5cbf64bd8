"""Weights files as people save them, and models as people write them."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file, save_model
from torch import nn
from torch.nn.functional import cross_entropy, interpolate

from fedflower.base.errors import InputError
from fedflower.experiment.worker import Task, Worker
from fedflower.models.architectures import Architecture
from tests.support import models
from tests.support.experiments import prepare

OWN = "tests.support.models:"
ROWS = np.arange(12)


@pytest.fixture
def start_from(tmp_path):
    def experiment(state, model, **settings):
        save_file({key: value.clone() for key, value in state.items()}, tmp_path / "w.safetensors")
        return prepare(model=model, init_weights=str(tmp_path / "w.safetensors"), **settings)

    return experiment


def trained(experiment):
    inputs, network = experiment.inputs, experiment.network
    worker = Worker(inputs.config, network, inputs.dataset, [0.0] * 3, [1.0] * 3)
    return network.stock_state(
        worker.train(Task(0, 1, ROWS, experiment.first_model, {})).model, experiment.initial_state
    )


def unchanged(before, after):
    return {key for key in before if key in after and torch.equal(before[key], after[key])}


def owners(keys):
    return {key.partition(".")[0] for key in keys}


def said(experiment):
    return " ".join(experiment.notes)


@pytest.mark.parametrize("projection", [0, 8])
def test_a_distilled_deit_loads_under_two_new_heads(start_from, projection):
    published = models.distilled(1000).state_dict()
    experiment = start_from(published, OWN + "distilled", input_size=32, local_rule="moon", moon_projection=projection)
    state = experiment.initial_state
    assert owners(published.keys() - unchanged(published, state)) == {"head", "head_dist"}
    assert "random weights: head, head_dist." in said(experiment)
    assert not owners(unchanged(state, trained(experiment))) & {"head", "head_dist", "blocks"}


@pytest.mark.parametrize(
    ("model", "size", "heads"),
    [
        ("distilled", 32, {"head", "head_dist"}),
        ("Auxiliary", 8, {"aux", "head"}),
        ("as_wide_as_its_head", 8, {"3"}),
        ("normed_head", 8, {"2"}),
    ],
)
def test_fedbabu_freezes_every_head_and_nothing_else(model, size, heads):
    experiment = prepare(model=OWN + model, input_size=size, local_rule="fedbabu", weight_decay=0.1)
    state = experiment.initial_state
    assert unchanged(state, trained(experiment)) == {key for key in state if key.partition(".")[0] in heads}


@pytest.mark.parametrize(
    ("model", "publish", "key", "prefix"),
    [
        ("test_vit", lambda: timm.create_model("test_vit", img_size=224), "pos_embed", 1),
        (OWN + "distilled", lambda: models.distilled(1000, 224), "pos_embed", 2),
        (OWN + "torchvision_vit", lambda: models.torchvision_vit(1000, 224), "encoder.pos_embedding", 1),
    ],
)
def test_positions_for_224_pixels_are_resampled_for_32(start_from, model, publish, key, prefix):
    published = publish().state_dict()
    experiment = start_from(published, model, input_size=32)
    tokens, patches = published[key][0].split([prefix, 196])
    grid = interpolate(patches.T.reshape(1, -1, 14, 14), (2, 2), mode="bicubic", antialias=True)
    torch.testing.assert_close(experiment.initial_state[key][0], torch.cat([tokens, grid.reshape(-1, 4).T]))
    assert f"resampled for 32 pixels: {key}" in said(experiment)
    assert all(value.isfinite().all() for value in trained(experiment).values())


def test_swins_windows_shrink_with_the_image(start_from):
    published, table = models.swin(1000, 224).state_dict(), "layers.1.blocks.0.attn.relative_position_bias_table"
    published[table].fill_(0.25)
    state = start_from(published, OWN + "swin", input_size=32).initial_state
    torch.testing.assert_close(state[table], torch.full((7 * 7, 1), 0.25))


def test_positions_that_cannot_be_resampled_point_to_the_size(start_from):
    published = models.distilled(10).state_dict() | {"pos_embed": torch.zeros(1, 2 + 14 * 7, 24)}
    with pytest.raises(InputError, match=r"pos_embed is \(1, 100, 24\).*set input-size"):
        start_from(published, OWN + "distilled", input_size=32)


def test_another_patch_size_is_another_model(start_from):
    published = timm.create_model("test_vit", patch_size=8).state_dict()
    with pytest.raises(InputError, match=r"patch_embed\.proj\.weight is \(64, 3, 8, 8\), not \(64, 3, 16, 16\)"):
        start_from(published, "test_vit", input_size=32)


@pytest.mark.slow
def test_googlenet_loads_and_trains_on_its_main_logits(start_from):
    published = torchvision.models.googlenet(init_weights=False).state_dict()
    experiment = start_from(published, OWN + "googlenet", input_size=32, weight_decay=0.0, local_epochs=1)
    assert experiment.network.head_names == ("aux2.fc2", "aux1.fc2", "fc")
    assert len(published.keys() - unchanged(published, experiment.initial_state)) == 6
    assert "only its main logits" in said(experiment)
    still = unchanged(experiment.initial_state, trained(experiment))
    assert "aux1.fc2.weight" in still and not {"fc.weight", "conv1.conv.weight"} & still


def test_torchvisions_builders_get_the_classes_by_keyword():
    assert Architecture("torchvision.models:squeezenet1_1", 7, 32).build().num_classes == 7


@pytest.mark.parametrize(
    ("model", "logits"),
    [
        ("Auxiliary", lambda model, images: model(images)["out"]),
        ("WithFeatures", lambda model, images: model(images)[1]),
        ("grey", lambda model, images: model(images.sum(1, keepdim=True) / 3)),
        ("GreyPerceptron", lambda model, images: model(images.sum(1) / 3)),
    ],
)
def test_a_step_is_that_of_the_users_own_model(model, logits):
    recipe = {"local_epochs": 1, "batch_size": 12, "learning_rate": 0.1, "weight_decay": 0.0, "clip_norm": 0.0}
    experiment = prepare(model=OWN + model, precision="float64", **recipe)
    own, train = getattr(models, model)(10).double(), experiment.inputs.dataset.train
    own.load_state_dict(experiment.initial_state)
    images = torch.tensor(train.images[ROWS] / 255).permute(0, 3, 1, 2)
    cross_entropy(logits(own, images), torch.tensor(train.labels[ROWS])).backward()
    torch.optim.SGD(own.parameters(), lr=0.1).step()
    torch.testing.assert_close(state := trained(experiment), own.state_dict())
    assert experiment.network.architecture.with_state(state).eval()(images).shape == (12, 10)
    assert ("takes one channel" in said(experiment)) == model.lower().startswith("grey")


@pytest.mark.parametrize(("given", "own"), [(1, "convolutional"), (3, "grey")])
def test_weights_for_other_channels_answer_grey_images_alike(start_from, given, own):
    published, images = models.convolutional(10, given), torch.randn(2, 1, 8, 8)
    experiment = start_from(published.state_dict(), OWN + own)
    torch.testing.assert_close(experiment.network(images.repeat(1, 3, 1, 1)), published(images.repeat(1, given, 1, 1)))
    assert "0.weight is converted" in said(experiment)
    assert "Its head (3) fits and is kept" in said(experiment)


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda model: nn.DataParallel(model).state_dict(),
        lambda model: nn.ModuleDict({"_orig_mod": nn.DataParallel(model)}).state_dict(),
        lambda model: {key.replace("1.", "1._orig_mod.", 1): value for key, value in model.state_dict().items()},
        lambda model: torch.optim.swa_utils.AveragedModel(model).state_dict(),
        lambda model: nn.ModuleDict({"model": model, "loss": nn.CrossEntropyLoss(torch.ones(10))}).state_dict(),
        lambda model: model.state_dict() | {"AuxLogits.fc.weight": torch.ones(3, 3)},
    ],
)
def test_a_file_from_a_wrapped_or_compiled_model_loads(start_from, wrapped):
    published = timm.create_model("test_resnet", num_classes=10)
    experiment = start_from(wrapped(published), "test_resnet", input_size=32, normalization="model")
    torch.testing.assert_close(experiment.initial_state, published.state_dict(), rtol=0, atol=0)
    assert experiment.notes[0].startswith(("Weights w.safetensors: Wrappers", "Weights w.safetensors: Its head"))


def test_a_tensor_with_two_names_is_stored_once(tmp_path):
    save_model(published := models.tied(10), tmp_path / "w.safetensors")
    state = prepare(model=OWN + "tied", init_weights=str(tmp_path / "w.safetensors")).initial_state
    torch.testing.assert_close(state, published.state_dict())


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda state: {f"{part}.{key}": state[key] for key in state for part in ("ema", "net")}, "'ema.' and.*'net.'"),
        (lambda state: {f"module.{key}": state[key] for key in state if key != "0.bias"}, "it lacks 0.bias"),
        (lambda state: state | {"7.weight": torch.ones(1)}, "the model has no 7.weight"),
        (lambda state: state | {"0.bias": torch.full((4,), torch.nan)}, "0.bias holds NaN"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(start_from, changed, message):
    with pytest.raises(InputError, match=rf"w\.safetensors does not fit model.*{message}"):
        start_from(changed(models.convolutional(10).state_dict()), OWN + "convolutional")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": OWN + "AuxiliaryFirst"}, "must return its logits, alone or first"),
        ({"model": OWN + "AlwaysBoth"}, "not a tuple. Return only the logits"),
        ({"model": OWN + "grey", "input_size": 9}, "of 9 pixels: mat1 and mat2.*Change input-size"),
    ],
)
def test_a_doubtful_model_is_refused_with_the_cause(settings, message):
    with pytest.raises(InputError, match=message):
        prepare(**settings)


def test_a_pickle_is_refused_with_the_way_on(tmp_path):
    torch.save({}, tmp_path / "w.pth")
    with pytest.raises(InputError, match="save_file"):
        prepare(init_weights=str(tmp_path / "w.pth"))
