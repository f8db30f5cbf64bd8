"""`strategy = ridge` and `head-start = ridge`, on the digits under a small frozen model."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from fedflower.analysis import predict
from fedflower.analysis.onnx_export import export_onnx
from fedflower.base.errors import InputError
from fedflower.client import ridge_answers
from fedflower.config import Config
from fedflower.data import load_dataset
from fedflower.models.stored import load_model, preprocessor
from fedflower.report.comparison import compare_runs
from fedflower.report.privacy import privacy_facts
from fedflower.runs.reader import load_run
from tests.support import in_process
from tests.support.live_fleet import LiveFleet
from tests.support.real_flower import as_options, bits, fedflower, finished

MODEL = {"model": "tests.support.plugins:wide_features", "report": False}
RIDGE = MODEL | {"strategy": "ridge", "num-clients": 2}


def outputs(run, images):
    """The head's input and the logits, from the stored stock model."""
    model, inputs = load_model(run), preprocessor(run).test(torch.tensor(np.array(images)).permute(0, 3, 1, 2))
    with torch.no_grad():
        return model[:-1](inputs).double().numpy(), model(inputs).double()


def assert_is_the_pooled_head(run, images, labels, weights=None):
    features, line = outputs(run, images)[0], run.metrics[0]
    classes = np.eye(len(run.info["classes"]))
    expected = Ridge(line["ridge_lambda"], fit_intercept=False).fit(normalize(features), classes[labels], weights).coef_
    scale = line["ridge_scale"] / np.average(np.linalg.norm(features, axis=1), weights=weights)
    stored = load_file(run.path / "model.safetensors")
    np.testing.assert_allclose(stored["6.weight"] / scale, expected, atol=3e-5 * np.abs(expected).max())
    assert not stored["6.bias"].any()


@pytest.fixture(scope="module")
def digits():
    return load_dataset(Config())


def write_digits(folder, digits, rows):
    for row in rows:
        (place := folder / str(digits.train.labels[row])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(digits.train.images[row]).save(place / f"{row}.png")
    return str(folder)


def test_every_split_gives_the_head_of_the_pooled_images_with_calibrated_probabilities(flower, digits, tmp_path):
    splits = {
        "one": {"num-clients": 1},
        "skewed": {"dirichlet-alpha": 0.05, "transport": "arrays", "report": True},
        "many": {"num-clients": 30, "partition": "labels", "labels-per-client": 2},
    }
    runs = [finished(each) for each in flower.run_all(tmp_path, {k: RIDGE | v for k, v in splits.items()}).values()]
    heads = [load_file(run.path / "model.safetensors")["6.weight"] for run in runs]
    for run, head in zip(runs, heads, strict=True):
        assert (len(run.metrics), run.metrics[0]["images_trained"]) == (1, len(digits.train))
        np.testing.assert_allclose(head, heads[0], atol=1e-6 * np.abs(head).max())
    assert_is_the_pooled_head(runs[0], digits.train.images, digits.train.labels)
    assert (runs[1].path / "report.html").exists()

    logits, labels = outputs(runs[0], digits.test.images)[1], torch.tensor(digits.test.labels)
    losses = [float(torch.nn.functional.cross_entropy(factor * logits, labels)) for factor in (0.6, 1, 1.6)]
    assert losses[1] == min(losses) == pytest.approx(runs[0].metrics[0]["test_loss"], rel=1e-3)
    assert runs[0].accuracy()["final"] > 0.93
    # The sums go up once and come back once, beside the frozen weights.
    sums = 8 * (96 * 97 // 2 + 96 * 10)
    assert runs[0].metrics[0]["bytes_total"] - runs[0].info["frozen_bytes"] == pytest.approx(2 * sums, rel=0.4)


def test_the_balanced_loss_weights_each_class_alike(digits, tmp_path):
    rows = np.flatnonzero((digits.train.labels < 2) | (np.arange(len(digits.train)) < 150))
    write_digits(tmp_path / "set" / "test", digits, np.setdiff1d(np.arange(200), rows))
    write_digits(tmp_path / "set" / "train", digits, rows)
    settings = {"dataset": str(tmp_path / "set"), "loss": "balanced", "partition": "labels", "labels-per-client": 10}
    run = in_process.run(tmp_path / "run", RIDGE | settings)
    labels = digits.train.labels[rows]
    assert_is_the_pooled_head(run, digits.train.images[rows], labels, len(rows) / 10 / np.bincount(labels)[labels])


def test_a_private_head_is_one_release_that_devices_enter_in_their_books(digits, tmp_path):
    import dp_accounting

    folders = [write_digits(tmp_path / str(half), digits, range(half, len(digits.train), 2)) for half in (0, 1)]
    devices = [{"dataset": folder, "state-dir": f"{folder}-state", "dp-epsilon": 9.0} for folder in folders]
    settings = RIDGE | {"dataset": "devices", "image-size": 8, "classes": "0,1,2,3,4,5,6,7,8,9", "dp-level": "image"}
    answers = []

    def watch(message, answer):
        reply = answer(message)
        answers.extend([reply.content["answer"]] if "answer" in reply.content else [])
        return reply

    run = in_process.run(tmp_path / "run", settings | {"validation-share": 0.15}, devices=devices, intercept=watch)
    spent = run.info["privacy"]
    accountant = dp_accounting.rdp.RdpAccountant().compose(dp_accounting.GaussianDpEvent(spent["noise_multiplier"]))
    assert accountant.get_epsilon(1e-5) + spent["count_epsilon"] == pytest.approx(8, rel=0.01)
    assert [sorted(each) for each in answers] == [["gram", "length", "mass", "targets"]] * 2 + [["losses"]] * 2
    assert not any(each[name].numpy().any() for each in answers[:2] for name in ("mass", "length"))
    facts = privacy_facts(compare_runs([run]).groups)
    assert "releases the sums" in facts["Mechanism"] and "Sizes" not in facts
    assert run.accuracy()["final"] > 0.4 and not list(run.path.glob("unknown*"))
    (entry,) = json.loads((tmp_path / "0-state" / "privacy-spent.json").read_text()).values()
    assert entry["turns"] == [[[spent["noise_multiplier"], 1.0, 1], 1]]
    with pytest.raises(Exception, match=r"budget|dp-epsilon"):
        in_process.run(tmp_path / "again", settings, devices=devices)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compression": "int8"}, "compression = int8 has no meaning"),
        ({"train-only": "lora"}, "train-only = lora has no meaning"),
        ({"dp-level": "client"}, "fedavg"),
        ({"model": "torchvision.models:squeezenet1_1", "input-size": 32}, "no closed form"),
        ({"strategy": "alone", "head-start": "ridge"}, "Leave out head-start"),
        ({"strategy": "fedavg", "head-start": "ridge", "train-only": "head", "dp-level": "image"}, "epsilons.*add up"),
    ],
)
def test_what_has_no_closed_form_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        in_process.run(tmp_path / "run", RIDGE | settings)


@pytest.mark.parametrize(
    "method",
    [
        {"strategy": "fedavg", "server-optimizer": "momentum"},
        {"strategy": "gossip", "compression": "int8", "train-only": "lora"},
        {"strategy": "scaffold", "train-only": "head"},
        {"strategy": "cyclic", "momentum": 0.5, "keep-optimizer": True},
        {"strategy": "push-sum"},
        {"strategy": "pfedla", "transport": "arrays"},
        {"strategy": "pooled"},
    ],
    ids=lambda method: method["strategy"],
)
def test_any_strategy_begins_from_that_head_and_resumes_exactly(tmp_path, method):
    common = MODEL | {"num-clients": 3, "samples-per-client": 100}
    ridge = in_process.run(tmp_path / "ridge", common | {"strategy": "ridge"})
    common |= {"head-start": "ridge", "local-steps": 2, "batchnorm-statistics": "frozen", "optimizer": "sgd"} | method
    still = in_process.run(tmp_path / "still", common | {"num-server-rounds": 1, "learning-rate": 1e-9})
    assert still.metrics[0]["test_loss"] == pytest.approx(ridge.metrics[0]["test_loss"], rel=1e-3)
    whole = in_process.run(tmp_path / "whole", common | {"num-server-rounds": 2, "learning-rate": 1e-3})
    in_process.run(tmp_path / "half", common | {"num-server-rounds": 1, "learning-rate": 1e-3})
    assert bits(in_process.resume(tmp_path / "half", 2).path) == bits(whole.path) != bits(still.path)
    first, last = (load_file(whole.path / name) for name in ("checkpoint/initial.safetensors", "model.safetensors"))
    np.testing.assert_allclose(last["1.running_var"], first["1.running_var"], rtol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [RIDGE, MODEL | {"num-clients": 2, "validation-share": 0.3, "num-server-rounds": 2, "local-epochs": 1}],
    ids=["ridge", "fedavg"],
)
def test_a_photo_like_none_is_marked_by_predict_and_by_the_export_at_any_size(digits, tmp_path, settings):
    run, rng = in_process.run(tmp_path / "run", settings), np.random.default_rng(0)
    strange = rng.integers(0, 256, (40, 8, 8, 3), dtype=np.uint8)
    for number, image in enumerate([*digits.test.images, *strange]):
        Image.fromarray(image).save(tmp_path / f"{number:03}.png")
    marks = np.array([each.unknown for each in predict(run, sorted(tmp_path.glob("*.png")))])
    assert 0.015 < marks[:-40].mean() < 0.1 and marks[-40:].mean() > 0.9

    session = onnxruntime.InferenceSession(export_onnx(run, tmp_path / "model.onnx"))
    images = np.concatenate([digits.test.images, strange]).transpose(0, 3, 1, 2).astype(np.float32) / 255
    assert session.run(["unknown"], {"images": images})[0].tolist() == marks.tolist()
    Image.fromarray(digits.test.images[0]).resize((57, 64)).save(photo := tmp_path / "large.bmp")
    (shares,) = session.run(["probabilities"], {"images": np.float32(Image.open(photo)).transpose(2, 0, 1)[None] / 255})
    (expected,) = predict(run, photo, top=10)
    assert dict(zip(run.info["classes"], shares[0], strict=True)) == pytest.approx(expected.probabilities, abs=0.02)


@pytest.mark.slow
def test_real_devices_fit_the_head_withhold_a_tiny_class_and_keep_the_backbone_for_the_next_run(digits, tmp_path):
    labels = digits.train.labels
    lone = np.flatnonzero(labels == 3)[:2]
    held = [np.flatnonzero(labels < 2)[:80], np.flatnonzero((labels == 1) | (labels == 2))[-80:]]
    own = {}
    for index, rows in enumerate(held):
        write_digits(tmp_path / str(index) / "test", digits, np.flatnonzero(labels == index + 1)[60:70])
        write_digits(tmp_path / str(index) / "train", digits, [*rows, *lone[: 2 * index]])
        own[index] = {"dataset": str(tmp_path / str(index))}
    settings = RIDGE | {"dataset": "devices", "image-size": 8}
    tuning = settings | {"strategy": "gossip", "head-start": "ridge", "train-only": "lora", "num-server-rounds": 1}
    with LiveFleet(tmp_path / "fleet", 2, own, names=["north", "south"], approved=[MODEL["model"]]) as fleet:

        def command(*arguments):
            done = fedflower(*arguments, "--superlink", "fleet", env=fleet.env)
            assert done.returncode == 0, done.stderr
            return done.stderr

        said = command("run", "--out", tmp_path / "ridge", *as_options(settings))
        command("run", "--out", tmp_path / "lora", *as_options(tuning))
        command("resume", tmp_path / "lora", "--rounds", 2)
    assert "The head lacks 2 images of south" in said
    ridge, lora, rows = load_run(tmp_path / "ridge"), load_run(tmp_path / "lora"), np.concatenate(held)
    assert_is_the_pooled_head(ridge, digits.train.images[rows], labels[rows])
    assert ridge.metrics[0]["withheld_images"] == 2

    devices = [each | {"state-dir": str(tmp_path / f"state-{index}")} for index, each in own.items()]
    unbroken = in_process.run(tmp_path / "unbroken", tuning | {"num-server-rounds": 2}, devices=devices)
    assert bits(unbroken.path) == bits(lora.path)
    spared = unbroken.metrics[0]["bytes_server"] - lora.metrics[0]["bytes_server"]
    assert spared == 2 * lora.info["frozen_bytes"]


@pytest.mark.slow
def test_a_sweep_sets_it_against_training_and_skips_it_when_repeated(tmp_path):
    (file := tmp_path / "sweep.toml").write_text(
        f'model = "{MODEL["model"]}"\nnum-clients = 2\nnum-server-rounds = 2\nlocal-epochs = 1\n'
        '[axes]\nstrategy = ["ridge", "fedavg"]'
    )
    written = []
    for _ in range(2):
        done = fedflower("sweep", file, "--out", tmp_path / "study")
        assert done.returncode == 0, done.stderr
        written.append(sorted(each.stat().st_mtime_ns for each in tmp_path.glob("study/runs/*/model.safetensors")))
    assert len(written[0]) == 2 and written[0] == written[1]
    assert "Ridge head" in (tmp_path / "study" / "report.html").read_text()
    assert "of sums from each client" in fedflower("plan", *as_options(RIDGE)).stdout


def test_a_large_set_of_a_few_videos_is_calibrated_on_whole_ones(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(ridge_answers, "_OUTPUTS_TO_CALIBRATE", 1e-6)
    rows = np.arange(600)
    arrays = {"images": digits.train.images[rows], "labels": digits.train.labels[rows], "video_id": rows // 50}
    np.savez(tmp_path / "frames.npz", **arrays)
    run = in_process.run(tmp_path / "run", RIDGE | {"dataset": str(tmp_path / "frames.npz")})
    assert run.metrics[0]["test_loss"] < 1 and run.accuracy()["final"] > 0.8
