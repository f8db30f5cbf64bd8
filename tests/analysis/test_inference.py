import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix, log_loss, recall_score

from fedflower.analysis import evaluate, predict
from fedflower.base import machine
from fedflower.base.errors import InputError
from fedflower.cli import evaluate as commands
from fedflower.config import Config
from fedflower.data import load_dataset
from fedflower.data.loading import READING_KEYS
from fedflower.models.stored import load_model
from fedflower.training.scoring import fixed_sample
from tests.support.stored_runs import as_inputs, invoke, save_model, write_run


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDFLOWER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield write_run(tmp_path_factory.mktemp("run"))


@pytest.fixture
def run(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "run")


@pytest.fixture(scope="module")
def digits(stored):
    return load_dataset(Config()).test


@pytest.fixture(scope="module")
def logits(stored, digits):
    return load_model(stored)(as_inputs(digits, range(len(digits)))[0]).detach()


def save_images(folder, digits, names):
    """Five images of each digit in `names`, in a folder of that name. Returns their rows."""
    rows = np.concatenate([np.flatnonzero(digits.labels == label)[:5] for label in names])
    for row in rows:
        (place := folder / names[digits.labels[row]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(digits.images[row]).save(place / f"{row:03}.png")
    return rows


def replace_in(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def test_agrees_with_scikit_learn(run, digits, logits):
    result, predicted = evaluate(run), logits.argmax(1).numpy()
    assert 0.5 < result.accuracy == np.mean(predicted == digits.labels)
    assert result.loss == pytest.approx(log_loss(digits.labels, logits.double().softmax(1).numpy()), rel=1e-4)
    np.testing.assert_array_equal(result.confusion, confusion_matrix(digits.labels, predicted))
    assert list(result.class_accuracy.values()) == pytest.approx(recall_score(digits.labels, predicted, average=None))


def test_scores_the_sample_that_the_run_was_scored_on(run, digits):
    replace_in(run / "config.toml", "eval-samples = 0", "eval-samples = 40")
    np.testing.assert_array_equal(evaluate(run).labels, digits.labels[fixed_sample(np.arange(len(digits)), 40)])


def test_another_set_is_matched_by_name_and_scored_whole(run, digits, logits, tmp_path):
    rows = save_images(tmp_path / "new", digits, {3: "3", 8: "8"})
    result = evaluate(run, tmp_path / "new")
    assert result.labels.tolist() == [3] * 5 + [8] * 5
    assert result.predicted.tolist() == logits[rows].argmax(1).tolist()
    assert result.class_accuracy["0"] is None


def test_another_sets_own_test_split_is_used(run, digits, tmp_path):
    save_images(tmp_path / "new/train", digits, {3: "3", 2: "8"})
    save_images(tmp_path / "new/test", digits, {8: "8"})
    assert evaluate(run, tmp_path / "new").labels.tolist() == [8] * 5


def test_unknown_classes_and_unreadable_images_are_named(run, digits, tmp_path):
    save_images(tmp_path / "new", digits, {3: "3", 8: "eight"})
    with pytest.raises(InputError, match="does not know: 'eight'"):
        evaluate(run, tmp_path / "new")
    (tmp_path / "new/eight").rename(tmp_path / "new/8")
    (tmp_path / "new/8/broken.png").write_text("no")
    with pytest.raises(InputError, match=r"broken\.png"):
        evaluate(run, tmp_path / "new")
    assert len(evaluate(run, tmp_path / "new", {"skip-unreadable": True}).labels) == 10
    with pytest.raises(InputError, match="takes image-fit, image-column"):
        evaluate(run, tmp_path / "new", {"seed": 1})


def test_a_run_on_devices_needs_a_dataset(run):
    replace_in(run / "config.toml", '"digits"', '"devices"')
    with pytest.raises(InputError, match="--dataset"):
        evaluate(run)
    assert len(evaluate(run, "digits").labels) == 1797
    assert "cannot be left out" in evaluate(run, "digits").notes[-1]


def test_command_keeps_class_names_as_text(run, digits, tmp_path):
    names = {0: "=1+1", 1: "[red]$x^$"}
    save_images(tmp_path / "new", digits, names)
    for label, name in names.items():
        replace_in(run / "run.json", f'"{label}"', f'"{name}"')
    output = invoke(commands.evaluate, run, "--dataset", tmp_path / "new").output
    assert "[red]$x^$" in output and "True \\ predicted" in output
    header, first, *_ = csv.reader((run / "evaluation/confusion.csv").read_text("utf-8-sig").splitlines())
    assert header[1:3] == ["'=1+1", "[red]$x^$"] and first[0] == "'=1+1" and sum(map(int, first[1:])) == 5
    assert Image.open(run / "evaluation/confusion.png").width > 500


def test_json_is_the_only_output(run):
    printed = json.loads(invoke(commands.evaluate, run, "--json").stdout)
    assert printed == json.loads((run / "evaluation/evaluation.json").read_text())
    assert printed["accuracy"] == np.trace(printed["confusion"]) / printed["images"]


def test_predicts_files_and_folders_in_order(run, digits, logits, tmp_path):
    rows = save_images(tmp_path / "new", digits, {1: "a", 2: "b", 5: "c", 7: "d"})
    predictions = predict(run, tmp_path / "new", top=99)
    assert [one.file.name for one in predictions] == [f"{row:03}.png" for row in rows]
    for one, expected in zip(predictions, logits[rows].softmax(1), strict=True):
        assert one.label == str(int(expected.argmax()))
        assert one.probabilities == pytest.approx({str(i): p for i, p in enumerate(expected.tolist())}, abs=1e-5)


def test_an_unreadable_image_is_named_and_the_rest_classified(run, tmp_path):
    Image.new("RGBA", (50, 31), "grey").save(good := tmp_path / "[bold]good.png")
    (bad := tmp_path / "bad.jpg").write_text("no")
    with pytest.raises(InputError, match=r"bad\.jpg"):
        predict(run, [good, bad])
    result = invoke(commands.predict, run, bad, good, tmp_path / "gone.png", "--top", 2)
    assert result.exit_code == 2 and "bad.jpg" in result.stderr and "gone.png" in result.stderr
    assert result.stdout.startswith(f"{good}: ") and result.stdout.count("%") == 2
    assert [line["label"] for line in json.loads(invoke(commands.predict, run, bad, "--json").stdout)] == [None]


def test_bad_predictions(run):
    with pytest.raises(InputError, match="holds no images"):
        predict(run, run)
    with pytest.raises(InputError, match="at least 1"):
        predict(run, "photo.png", top=0)


def test_a_diverged_model_is_not_scored(run):
    model = load_model(run)
    model.head.bias.data[0] = torch.nan
    save_model(model, run / "model.safetensors")
    with pytest.raises(InputError, match="NaN"):
        evaluate(run)


def test_deep_images_are_scaled_as_the_runs_own_were(run, digits, logits, tmp_path):
    rows = save_images(tmp_path / "new", digits, {3: "3", 8: "8"})
    for file in (tmp_path / "new").glob("*/*.png"):
        Image.fromarray(np.asarray(Image.open(file))[..., 0].astype(np.uint16) + 1000).save(file)
    info = json.loads((run / "run.json").read_text())

    def store(**scaling):
        (run / "run.json").write_text(json.dumps({k: v for k, v in info.items() if k != "pixel_range"} | scaling))

    store(pixel_range="1000,1255")
    expected = logits[rows].softmax(1).max(1)
    assert evaluate(run, tmp_path / "new").predicted.tolist() == expected.indices.tolist()
    predictions = predict(run, tmp_path / "new")
    assert [one.probabilities[one.label] for one in predictions] == pytest.approx(expected.values.tolist(), abs=1e-5)
    store()  # a run from before the range was stored
    assert len({one.label for one in predict(run, tmp_path / "new")}) == 1
    assert "pixel-range = full" in evaluate(run, tmp_path / "new").notes[0]
    store(pixel_range="auto")
    with pytest.raises(InputError, match=r"records no scaling.*--pixel-range"):
        predict(run, tmp_path / "new")
    shown = invoke(commands.predict, run, tmp_path / "new", "--json", "--pixel-range", "1000,1255").stdout
    assert [one["probabilities"] for one in json.loads(shown)] == [
        pytest.approx(one.probabilities, abs=1e-5) for one in predictions
    ]
    with pytest.raises(InputError, match="pixel-range"):
        evaluate(run, tmp_path / "new")
    store(pixel_range="0,900")
    with pytest.raises(InputError, match="leaves it blank"):
        predict(run, tmp_path / "new")


def test_another_sets_unlabelled_images_are_not_scored(run, digits, tmp_path):
    save_images(tmp_path / "new/train", digits, {3: "3", 8: "8"})
    save_images(tmp_path / "new/test", digits, {8: "images"})
    result = evaluate(run, tmp_path / "new")
    assert result.labels.tolist() == [3] * 5 + [8] * 5
    assert "Left out 5 of 15 rows" in result.notes[0] and "no labelled test split" in result.notes[1]
    assert f"Note: {result.notes[0]}" in invoke(commands.evaluate, run, "--dataset", tmp_path / "new").stdout
    assert json.loads((run / "evaluation/evaluation.json").read_text())["notes"] == list(result.notes)


def test_help_names_every_reading_key():
    shown = "".join(invoke(commands.evaluate, "--help").stdout.split())
    assert f"read:{','.join(READING_KEYS)}." in shown


def test_both_commands_set_the_process_up(run, digits, tmp_path):
    save_images(tmp_path / "new", digits, {3: "3"})
    for command, arguments in ((commands.evaluate, ["--json"]), (commands.predict, [tmp_path / "new"])):
        torch.set_num_threads(machine.cores() + 1)
        invoke(command, run, *arguments)
        assert torch.get_num_threads() == machine.cores()


def test_sites_are_scored_one_by_one_and_an_earlier_evaluation_is_kept(run, digits, tmp_path):
    for row in range(60):
        place = tmp_path / "sites" / ("north" if row < 20 else "=south") / str(digits.labels[row])
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(digits.images[row]).save(place / f"{row}.png")
    invoke(commands.evaluate, run)
    first = (run / "evaluation" / "evaluation.json").read_text()
    for _ in range(2):
        invoke(commands.evaluate, run, "--dataset", tmp_path / "sites", "--set", "partition=natural")
    assert [file.read_text() for file in run.glob("evaluation-*/evaluation.json")] == [first]
    images, labels = as_inputs(digits, range(60))
    is_right = (load_model(run)(images).argmax(1) == labels).numpy()
    sites = json.loads((run / "evaluation" / "evaluation.json").read_text())["sites"]
    assert {name: site["accuracy"] for name, site in sites.items()} == {
        "north": is_right[:20].mean(),
        "=south": is_right[20:].mean(),
    }
    assert "'=south" in (run / "evaluation" / "sites.csv").read_text("utf-8-sig")
