"""A run that starts from another run's weights."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fedflower.models.architectures import Architecture
from fedflower.models.network import Network
from fedflower.models.weights import file_content
from tests.support import in_process
from tests.support.experiments import prepare
from tests.support.images import write_images
from tests.support.real_flower import finished

BRIEF = {"num-server-rounds": 1, "local-epochs": 1, "report": False}


@pytest.fixture(scope="module")
def first(flower, tmp_path_factory):
    """Through Flower, on a folder per site that no key describes."""
    folder = tmp_path_factory.mktemp("first")
    photos = write_images(
        folder / "photos", {f"{site}/{name}": 5 for site in "ab" for name in ("cat", "dog", "fox")}, 16
    )
    run = finished(flower.run_all(folder, {"run": BRIEF | {"dataset": photos, "input-size": 20}})["run"])
    assert run.metrics[0]["client_names"] == ["a", "b"]
    return run


def as_an_earlier_release_wrote(run, folder, name):
    (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
    save_file(load_file(run.path / "model.safetensors"), file, {"round": "1"})
    shutil.copy(run.path / "run.json", folder)
    return file


@pytest.mark.parametrize("classes", [("ant", "Cat", "dog"), ("cat", "dog", "eel", "fox"), ("dog", "fox")])
@pytest.mark.parametrize("earlier", ["", "model.safetensors", "kept/round-1/server.safetensors"])
def test_head_rows_follow_their_class_names(first, tmp_path, classes, earlier):
    if earlier:
        file = as_an_earlier_release_wrote(first, tmp_path / "old", earlier)
    else:
        file = shutil.copy(first.path / "model.safetensors", tmp_path)
    photos = write_images(tmp_path / "photos", dict.fromkeys(classes, 5), 32)
    warm, cold = prepare(dataset=photos, init_weights=str(file)), prepare(dataset=photos, input_size=20)
    trained = load_file(file)
    for key in (f"{warm.network.head_name}.{name}" for name in ("weight", "bias")):
        learnt = dict(zip(("cat", "dog", "fox"), trained[key], strict=True))
        expected = [learnt.get(name.lower(), row) for name, row in zip(classes, cold.initial_state[key], strict=True)]
        assert torch.equal(warm.initial_state[key], torch.stack(expected))
    assert warm.network.architecture.input_size == warm.inputs.image_size == 20
    assert json.loads(json.dumps(warm.inputs.normalization)) == list(first.info["normalization"].values())


def test_a_warm_run_resumes_without_its_file(first, tmp_path):
    file = shutil.copy(first.path / "model.safetensors", tmp_path / "start.safetensors")
    warm = in_process.run(tmp_path / "warm", BRIEF | {"dataset": first.config.dataset, "init-weights": str(file)})
    file.unlink()
    assert len(in_process.resume(warm.path, 2).metrics) == 2


def test_equal_models_give_equal_files():
    metadata = dict.fromkeys("abcdef", "é")
    assert len({file_content({"weight": torch.ones(3)}, metadata) for _ in range(5)}) == 1


@pytest.mark.parametrize(("name", "size"), [("levit_128s", 32), ("tiny_vit_5m_224", 32)])
def test_scores_follow_the_attention_biases_of_the_present_weights(name, size):
    architecture = Architecture(name, 3, size)
    scorer, fresh = (Network(architecture.build(), architecture, fast=False) for _ in range(2))
    with torch.no_grad():
        for key, tensor in fresh.tensors.items():
            if key.endswith(("attention_biases", "bn.weight")):
                tensor.uniform_(0.5, 1.5)
        images = torch.randn(2, 3, size, size)
        fresh.module.train().eval()
        expected = fresh(images)
        scorer.module.eval()
        scorer(images)
        with_other_weights = scorer(images, fresh.flat)
        scorer.load(fresh.arrays())
        for found in (with_other_weights, scorer(images)):
            np.testing.assert_array_equal(found, expected)
