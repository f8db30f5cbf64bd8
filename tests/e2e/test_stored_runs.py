"""Every run that a release has stored goes on as it would under that release. scripts/write_fixtures.py made them."""

import json
import re

import numpy as np
import onnx
import pytest
from PIL import Image
from safetensors.numpy import load_file

from fedflower.analysis import evaluate, predict
from fedflower.analysis.onnx_export import export_onnx
from fedflower.data import load_dataset
from fedflower.runs.reader import load_run
from tests.support import in_process
from tests.support.real_flower import finished
from tests.support.releases import FIXTURES, STORED_RUNS, facts_of, ready_to_resume, resumed_folder


def assert_holds(found, expected, tolerance, where=""):
    """`found` may have further fields."""
    if isinstance(expected, dict):
        assert found.keys() >= expected.keys(), where
        for key in expected:
            assert_holds(found[key], expected[key], tolerance, f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, tolerance, f"{where}/{index}")
    else:
        assert found == (pytest.approx(expected, rel=tolerance) if isinstance(expected, float) else expected), where


def assert_as_released(run, stored):
    before, expected = load_run(stored), resumed_folder(stored)
    tolerance = 1e-7 if run.config.precision == "float64" else 1e-4
    kept = len(before.metrics) - (before.status != "finished")
    assert (run.status, run.metrics[:kept]) == ("finished", before.metrics[:kept])
    assert (run.partition, run.validation) == (before.partition, before.validation)
    assert_holds(facts_of(run, stored), json.loads((expected / "facts.json").read_bytes()), tolerance)
    models = list(expected.glob("*.safetensors"))
    assert models or run.config.dp_level != "none"  # noise never repeats
    for file in models:
        ours, theirs = load_file(run.path / file.name), load_file(file)
        assert ours.keys() == theirs.keys()
        for name in theirs:
            np.testing.assert_allclose(ours[name], theirs[name], rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("transport", ["auto", "arrays"])
@pytest.mark.parametrize("stored", STORED_RUNS, ids=lambda folder: folder.name)
def test_a_stored_run_reaches_what_its_release_reaches(stored, transport, tmp_path):
    folder, settings, devices = ready_to_resume(stored, tmp_path)
    assert_as_released(in_process.resume(folder, settings=settings | {"transport": transport}, devices=devices), stored)


def test_a_stored_run_goes_on_through_flower(flower, tmp_path):
    stored = FIXTURES / "runs-a30e91a" / "compressed-gossip"
    _, settings, _ = ready_to_resume(stored, tmp_path)
    assert_as_released(finished(flower.run_all(tmp_path, {stored.name: settings})[stored.name]), stored)


def test_a_stored_run_keeps_its_split_and_crop_when_it_is_used(tmp_path):
    folder, settings, _ = ready_to_resume(FIXTURES / "runs-a30e91a" / "photos", tmp_path)
    run = in_process.resume(folder, settings=settings)
    assert evaluate(run).loss == pytest.approx(run.metrics[-1]["test_loss"], rel=1e-4)

    photo = Image.open(tmp_path / "images" / "5.png")
    photo.crop((2, 0, 10, 8)).save(tmp_path / "centre.png")
    whole, centre = predict(run, [tmp_path / "images" / "5.png", tmp_path / "centre.png"], top=4)
    assert whole.probabilities == pytest.approx(centre.probabilities, rel=1e-5)
    exported = onnx.load(export_onnx(run, tmp_path / "model.onnx"))
    assert {each.key: each.value for each in exported.metadata_props}["image_fit"] == "crop"

    trained = {
        load_dataset(run.config).train.images[row].tobytes()
        for row in np.concatenate(run.partition + run.validation).astype(int)
    }
    scored = evaluate(run, tmp_path / "images", {"class-names": "distinct"})
    assert (scored.trained_images, len(scored.labels)) == (2 * len(trained), 80 - 2 * len(trained))


def test_no_fixture_holds_a_private_key_or_the_path_that_it_was_written_in():
    files = [file for file in FIXTURES.rglob("*") if file.is_file() and file.suffix != ".pyc"]
    assert len(files) > len(STORED_RUNS) > 0
    assert [file for file in files if re.search(rb"PRIVATE KEY|[\"' =]/(tmp|home|Users)/", file.read_bytes())] == []
