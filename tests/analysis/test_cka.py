import copy
import csv
import json
import math
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from fedflower.analysis import cka, compare_kept_models
from fedflower.analysis.cka_estimator import hsic_vector, same_layer_cka
from fedflower.analysis.cka_rounds import balanced_batches
from fedflower.base.errors import InputError
from fedflower.cli.cka import cka as cka_command
from fedflower.config import Config
from fedflower.data import load_dataset
from fedflower.models.stored import load_model
from fedflower.runs.folder import kept_model_file
from tests.support.stored_runs import as_inputs, invoke, save_model, write_run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDFLOWER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield write_run(tmp_path_factory.mktemp("run"), {2: [0, 1, 3], 5: []})


def textbook_hsic(x, y):
    n, ones = len(x), np.ones(len(x))
    k, m = (
        g - np.diag(np.diag(g)) for g in (z @ z.T for z in (a.detach().double().flatten(1).numpy() for a in (x, y)))
    )
    return (np.trace(k @ m) + k.sum() * m.sum() / ((n - 1) * (n - 2)) - 2 * ones @ k @ m @ ones / (n - 2)) / (
        n * (n - 3)
    )


def textbook_cka(xs, ys):
    cross, first, second = (sum(map(textbook_hsic, *pair)) for pair in ((xs, ys), (xs, xs), (ys, ys)))
    return cross / math.sqrt(first * second)


def linear(weight, bias=0.0):
    layer = nn.Linear(*weight.shape[::-1])
    layer.load_state_dict({"weight": weight, "bias": torch.full([len(weight)], bias)})
    return nn.Sequential(layer)


def network():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Flatten(), nn.Linear(64, 5)
    )


def test_worked_example():
    x = torch.tensor([[1.0, 0], [0, 1], [1, 1], [2, 0], [0, 3], [1, 2]])
    y = torch.tensor([[1.0], [2], [2], [0], [5], [3]])
    k, m = hsic_vector(x), hsic_vector(y)
    assert [float(k @ m), float(k @ k), float(m @ m)] == pytest.approx([3.088889, 1.955556, 5.433333], abs=1e-6)
    result = cka(linear(torch.eye(3)[:2]), linear(torch.eye(3)[2:]), [torch.cat([x, y], 1)])
    assert result.overall == pytest.approx(0.947620, abs=1e-6)


def test_sums_over_batches_before_dividing_and_reads_outputs_before_they_are_overwritten():
    one, other = network().eval(), network().eval().to(memory_format=torch.channels_last)
    batches = [scale * torch.randn(size, 3, 6, 6) for scale, size in ((1, 4), (3, 9), (0.5, 6))]
    result = cka(one, other, iter(batches))
    assert result.rows == result.columns == ("0", "1", "5")
    outputs = [[[model[:end](batch) for batch in batches] for end in (1, 2, 6)] for model in (one, other)]
    np.testing.assert_allclose(result.matrix, [[textbook_cka(a, b) for b in outputs[1]] for a in outputs[0]], atol=1e-9)


def test_wide_layers_are_summed_in_blocks():
    x, y = torch.randn(2, 8, 40_000)
    assert float(hsic_vector(x) @ hsic_vector(x + y)) == pytest.approx(textbook_hsic(x, x + y), rel=1e-9)


def test_is_one_on_itself_and_leaves_the_model_as_it_was():
    model = network()
    before = copy.deepcopy(model.state_dict())
    result = cka(model, model, [(torch.randn(8, 3, 6, 6), "labels")])
    assert list(result.same_layer.values()) == pytest.approx([1, 1, 1])
    assert model.training and model[1].training and not model[0]._forward_hooks
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0.0), (7.0, 1e3), (1e25, 0.0)])
def test_rotation_scale_and_shift_change_nothing(scale, shift):
    weight, other, batches = torch.randn(6, 6), linear(torch.randn(3, 6)), torch.randn(40, 6).split(10)
    moved = linear(scale * torch.linalg.qr(torch.randn(6, 6)).Q @ weight, shift)
    assert cka(moved, other, batches).overall == pytest.approx(cka(linear(weight), other, batches).overall, abs=1e-5)


@pytest.mark.parametrize(("scale", "bias"), [(0, 0.0), (0, 0.1), (1e-7, 1.0), (math.nan, 0.0)])
def test_constant_layers_are_undefined_despite_rounding(scale, bias):
    model = nn.Sequential(nn.Linear(6, 6), *linear(scale * torch.randn(5, 6), bias))
    result = cka(model, model, torch.randn(21, 6).split(7))
    assert np.isnan(result.matrix).tolist() == [[False, True], [True, True]]
    assert result.overall == pytest.approx(1)


def test_one_odd_image_in_a_constant_batch_has_no_hsic():
    activations = torch.full((7, 3), 0.3)
    activations[2] = torch.randn(3)
    assert not hsic_vector(activations).any()


def test_named_and_reused_layers():
    shared = nn.Linear(4, 4)
    model = nn.Sequential(shared, nn.Tanh(), shared)
    result = cka(model, model, [torch.randn(8, 4)], second_layers=["1"])
    assert (result.rows, result.columns) == (("0", "0#2"), ("1",))
    assert math.isnan(result.overall)
    with pytest.raises(InputError, match="no layer 'head'"):
        cka(model, model, [torch.randn(8, 4)], ["head"])


@pytest.mark.parametrize(
    ("batches", "message"), [([torch.ones(3, 2)], "at least 4"), ([], "one batch"), (torch.ones(8, 2), "split")]
)
def test_bad_batches(batches, message):
    with pytest.raises(InputError, match=message):
        cka(linear(torch.eye(2)), linear(torch.eye(2)), batches)


def test_each_model_runs_once_per_batch():
    models, batches, calls = [network() for _ in range(3)], torch.randn(12, 3, 6, 6).split(6), []
    for model in models:
        model.register_forward_pre_hook(lambda model, _: calls.append(model))
    _, values = same_layer_cka(models, batches)
    assert calls == 2 * models
    np.testing.assert_allclose(values[2, 0], cka(models[2], models[0], batches).matrix.diagonal())


def test_default_batches_have_five_images_of_each_class():
    labels = np.arange(10_000) % 10
    rows = balanced_batches(labels)
    assert rows.shape == (20, 50) and len(np.unique(rows)) == 1000
    assert all(np.bincount(labels[batch]).tolist() == [5] * 10 for batch in rows)


@pytest.mark.parametrize(
    ("images", "classes", "batches", "shape"),
    [(50_000, 1000, None, (20, 128)), (359, 10, None, (7, 50)), (359, 10, 20, (20, 17)), (6, 3, None, (1, 6))],
)
def test_defaults_fit_the_test_set(images, classes, batches, shape):
    assert balanced_batches(np.arange(images) % classes, batches).shape == shape


def test_a_run_against_the_textbook(run):
    (result,) = compare_kept_models(run, [2], batches=2, batch_size=20)
    assert (result.clients, result.absent_clients) == ((0, 1, 3), (2,))
    test = load_dataset(Config()).test
    batches = [as_inputs(test, rows)[0] for rows in balanced_batches(test.labels, 2, 20)]
    client, server = (load_model(run, kept_model_file(run, 2, owner)) for owner in (3, None))
    expected = textbook_cka(list(map(client, batches)), list(map(server, batches)))
    assert result.against_server[2, result.layers.index("head")] == pytest.approx(expected, abs=1e-5)
    assert result.overall == pytest.approx(result.against_server.mean())


def test_command_writes_maps_and_numbers(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    dead = load_model(folder)
    dead.fc2.weight.data.zero_()
    save_model(dead, kept_model_file(folder, 2, 1))
    output = invoke(cka_command, folder, "--batches", 2).output
    assert "not sampled, or failed): 2" in output and "Round 5: no kept client" in output and "Undefined" in output
    maps = {f"round-2-{kind}.{suffix}" for kind in ("layers", "clients") for suffix in ("png", "csv")}
    assert {file.name for file in (folder / "cka").glob("[!.]*")} == {*maps, "round-2.json"}
    numbers = json.loads((folder / "cka/round-2.json").read_text())
    assert numbers["against_server"][1] == [pytest.approx(1)] * 3 + [None, None]
    assert f"{numbers['overall']:.4f} against the server" in output
    header, _, second, _ = csv.reader((folder / "cka/round-2-layers.csv").read_text().splitlines())
    assert header == ["client", "conv1", "conv2", "fc1", "fc2", "head"] and second[4:] == ["", ""]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": [2, 3]}, "Round 3 was not kept. Choose from 2, 5"),
        ({"rounds": [5]}, "None of the kept clients"),
        ({"clients": [7]}, "Client 7 was not kept"),
        ({"batch_size": 3}, "at least 4"),
        ({"batches": 0}, "at least 1"),
        ({"batches": 20, "batch_size": 50}, "there are 359"),
    ],
)
def test_bad_requests_fail_before_any_work(run, options, message):
    with pytest.raises(InputError, match=message):
        compare_kept_models(run, **options, on_batch=lambda *_: pytest.fail("work was done"))


@pytest.mark.parametrize(
    ("old", "new", "message"), [('"2,5"', '""', "kept no models"), ("test-share = 0.2", "test-share = 0.3", "changed")]
)
def test_runs_that_cannot_be_compared(run, tmp_path, old, new, message):
    config = shutil.copytree(run, tmp_path / "run") / "config.toml"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        compare_kept_models(config.parent)
