import pytest

from fedflower.base.errors import InputError
from fedflower.config import DEVICE_DATA, Config
from fedflower.experiment.inputs import Inputs


def inputs(**values):
    return Inputs.load(Config.parse({"dataset": DEVICE_DATA, **values}))


@pytest.mark.parametrize(
    ("model", "mean", "std"),
    [
        ("vit-small", (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
        ("resnet50", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ("vit_base_patch32_clip_224.openai", (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    ],
)
def test_a_model_is_given_its_own_mean_and_std(model, mean, std):
    loaded = inputs(model=model, normalization="model")
    assert (loaded.normalization, loaded.notes) == ((mean, std), [])


def test_trained_weights_under_another_normalization_get_a_warning():
    (note,) = inputs(model="vit-small", normalization="imagenet").notes
    assert "mean (0.5, 0.5, 0.5)" in note
    assert "imagenet gives mean (0.485, 0.456, 0.406)" in note
    assert "normalization = model" in note
    assert inputs(model="resnet50", normalization="imagenet").notes == []
    assert inputs(model="resnet50", pretrained=False).notes == inputs(model="cnn").notes == []


def test_a_model_without_published_weights_has_no_normalization():
    with pytest.raises(InputError, match="'cnn' is not one"):
        inputs(model="cnn", normalization="model")
