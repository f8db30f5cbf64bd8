"""ONNX files, run by onnxruntime."""

import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.special import softmax

from fedflower.analysis import predict
from fedflower.base.errors import InputError
from fedflower.cli.evaluate import export
from fedflower.config import Config
from fedflower.data import load_dataset
from fedflower.runs.reader import load_run
from tests.support.real_flower import SMALL, finished
from tests.support.stored_runs import invoke, write_run

RESNET = {"model": "resnet18-gn", "input-size": 32, "num-server-rounds": 1, "eval-samples": 10, "learning-rate": 0.001}


@pytest.mark.parametrize("settings", [{}, pytest.param(RESNET, marks=pytest.mark.slow)], ids=["cnn", "resized resnet"])
def test_the_file_gives_the_probabilities_of_predict(flower, tmp_path, settings):
    run = finished(flower.run_all(tmp_path, {"run": SMALL | {"validation-share": 0.2} | settings})["run"])
    invoke(export, run.path, "--out", tmp_path / "model.onnx", "--best")
    images = load_dataset(Config()).test.images[:5]
    for number, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(["logits"], {"images": images.transpose(0, 3, 1, 2).astype(np.float32) / 255})
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    expected = predict(run, [tmp_path / f"{number}.png" for number in range(5)], top=10, best=True)
    for shares, prediction in zip(softmax(logits, axis=1), expected, strict=True):
        assert dict(zip(classes, shares, strict=True)) == pytest.approx(prediction.probabilities, abs=1e-4)


def test_a_run_without_validation_has_no_best_model(tmp_path):
    run = load_run(write_run(tmp_path / "run"))
    with pytest.raises(InputError, match="validation-share"):
        invoke(export, run.path, "--out", tmp_path / "model.onnx", "--best")
    assert not (tmp_path / "model.onnx").exists()
