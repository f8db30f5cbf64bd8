"""What the product chooses where the user sets nothing."""

import csv
import json
import tomllib
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from fedflower.analysis.inference import evaluate
from fedflower.base.errors import InputError
from fedflower.cli import app
from fedflower.config import KEYS, Config
from fedflower.config.files import load_config, preset_folder
from fedflower.data import load_dataset
from fedflower.data.cache import cache_folder
from fedflower.experiment.choices import settle
from fedflower.experiment.inputs import Inputs
from fedflower.runs.reader import load_run
from fedflower.studies.grid import read_sweep
from fedflower.studies.modes import comparison_study
from fedflower.studies.twins import twin_study
from tests.support import ROOT, in_process
from tests.support.images import write_images

BRIEF = {"num-server-rounds": 1, "local-epochs": 1, "report": False}


def inputs_of(**keys):
    return Inputs.load(Config.parse(keys))


def write_photos(folder, classes=("cat", "dog"), count=6):
    rng = np.random.default_rng(0)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            small = Image.fromarray(rng.integers(0, 256, (6, 8, 3), dtype=np.uint8))
            small.resize((320, 240)).save(folder / name / f"{index}.jpg")
    return str(folder)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    counts = {f"{site}/{name}": 10 for site in ("east", "north", "south", "west") for name in ("cat", "dog")}
    return write_images(tmp_path_factory.mktemp("sites"), counts, 8)


@pytest.mark.parametrize("partition", ["auto", "dirichlet", "labels", "iid"])
@pytest.mark.parametrize("clients", [4, 13, "auto"])
def test_no_image_is_dealt_twice(partition, clients):
    dealt = np.concatenate(inputs_of(partition=partition, num_clients=clients).rows)
    assert len(set(dealt.tolist())) == len(dealt) > 900


def test_unequal_classes_are_shared_whole_among_their_holders(tmp_path):
    folder = write_images(tmp_path, {"train/a": 40, "train/b": 8, "train/c": 4, "test/a": 1}, 8)
    inputs = inputs_of(dataset=folder, partition="labels", labels_per_client=2, num_clients=3)
    counts = [np.bincount(inputs.dataset.train.labels[rows], minlength=3).tolist() for rows in inputs.rows]
    assert counts == [[20, 4, 0], [0, 4, 2], [20, 0, 2]]


@pytest.mark.parametrize(("partition", "size"), [("dirichlet", 400), ("iid", 400), ("labels", 300)])
def test_copies_must_be_asked_for(partition, size):
    keys = {"partition": partition, "num_clients": 4, "samples_per_client": size}
    with pytest.raises(InputError, match="dirichlet-disjoint = false"):
        inputs_of(**keys)
    assert [len(rows) for rows in inputs_of(**keys, dirichlet_disjoint=False).rows] == [size] * 4


@pytest.mark.parametrize(("clients", "expected"), [(1, 1), (4, 4), (10, 10), (12, 10), (99, 10), (100, 10), (500, 50)])
def test_at_least_ten_clients_take_part(clients, expected):
    assert Config.parse({"num-clients": clients}).deciding_settings()["clients-per-round"] == expected


def test_a_typed_value_wins_and_a_changed_copy_chooses_anew():
    assert Config.parse({"num-clients": 12, "fraction-train": 0.1}).deciding_settings()["clients-per-round"] == 1
    assert Config.parse({"num-clients": 4}).replace(num_clients=200).fraction_train == 0.1
    assert load_config("cifar10-sites", ["fraction-train=AUTO"]).fraction_train == 10 / 12
    assert Config.parse({"model": "resnet18", "learning-rate": 0}).learning_rate == 0
    with pytest.raises(InputError, match="exceeds num-clients = 100"):
        inputs_of(clients_per_round=101)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *[({"aggregator": name, "num_clients": 2}, "brings only 2") for name in ("median", "trimmed-mean", "clipped")],
        ({"aggregator": "krum", "clients_per_round": 1}, "brings only 1"),
        ({"aggregator": "median", "dataset": "devices", "devices": "north,south"}, "brings only 2"),
        ({"aggregator": "median", "strategy": "gossip", "topology": "star"}, "a client has only 2"),
        ({"aggregator": "median", "strategy": "gossip", "topology": "one-peer-exp", "num_clients": 8}, "has only 2"),
        ({"aggregator": "trimmed-mean", "trimmed_mean_share": 0}, "cuts nothing"),
        ({"aggregator": "krum", "krum_kept": 10}, "keeps all of 10"),
        ({"aggregator": "krum", "krum_kept": 0, "krum_faulty_share": 0}, "keeps all of 10"),
    ],
)
def test_a_robust_aggregator_that_would_be_the_mean_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        inputs_of(**keys)


def test_dropouts_never_turn_the_median_into_the_mean(tmp_path):
    keys = {"num-clients": 4, "aggregator": "median", "dropout-rate": 0.4, "quorum": 0.0, "num-server-rounds": 6}
    summary = in_process.serve(BRIEF | keys | {"output-dir": str(tmp_path)}, in_process.InProcessGrid())
    lines = load_run(tmp_path).metrics
    stood_still = [now["test_loss"] == before["test_loss"] for before, now in pairwise(lines)]
    assert stood_still == [len(line["clients"]) < 3 for line in lines[1:]]
    assert {len(line["clients"]) for line in lines[1:]} >= {2, 3}
    assert f"In {sum(len(line['clients']) < 3 for line in lines)} rounds fewer than three" in "".join(summary)


def test_sites_run_as_plain_flwr_run_asks_for_them(sites, tmp_path, capsys):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    run = in_process.run(tmp_path / "run", declared | BRIEF | {"dataset": sites, "output-dir": str(tmp_path / "run")})
    assert "All 4 clients train in each round, weighted equally." in capsys.readouterr().out
    assert (run.info["classes"], run.info["client_names"]) == (["cat", "dog"], ["east", "north", "south", "west"])
    assert run.metrics[0]["clients"] == [0, 1, 2, 3]
    stored = tomllib.loads((run.path / "config.toml").read_text())
    used = {"partition": "natural", "num-clients": 4, "fraction-train": 1.0, "optimizer": "sgd", "learning-rate": 0.1}
    assert used.items() <= stored.items()
    assert len(in_process.resume(run.path, 2).metrics) == 2
    assert set(evaluate(run, sites).sites) == {"east", "north", "south", "west"}
    shown = json.loads(CliRunner().invoke(app, ["partition", "--set", f"dataset={sites}", "--json"]).stdout)
    assert (shown["partition"], shown["clients"]) == ("natural", run.info["client_names"])


@pytest.mark.parametrize(
    ("folders", "partition", "classes"),
    [
        ("a/cat a/dog b/cat b/dog test/cat test/dog", "natural", ("cat", "dog")),
        ("a/train/cat a/train/dog a/test/cat b/train/cat b/train/dog b/test/dog", "natural", ("cat", "dog")),
        ("cat/manx cat/siamese dog/pug dog/poodle", "dirichlet", ("cat", "dog")),
        ("cat/images dog/images", "dirichlet", ("cat", "dog")),
        ("train/cat train/dog test/cat test/dog", "dirichlet", ("cat", "dog")),
        ("cat/train dog/train cat/test dog/test", "dirichlet", ("cat", "dog")),
    ],
)
def test_sites_are_told_from_classes(tmp_path, folders, partition, classes):
    inputs = inputs_of(dataset=write_images(tmp_path, dict.fromkeys(folders.split(), 5), 8))
    assert (inputs.config.partition, inputs.classes) == (partition, classes)


def test_folders_with_two_meanings_are_refused(tmp_path):
    with pytest.raises(InputError, match="may be clients or classes"):
        inputs_of(dataset=write_images(tmp_path, dict.fromkeys(["a/cat", "a/dog", "b/dog", "b/fox"], 5), 8))


def test_a_table_with_owners_is_split_by_them_unless_the_user_deals_it(tmp_path):
    write_images(tmp_path, {"images": 30}, 8)
    with (table := tmp_path / "labels.csv").open("w", newline="") as file:
        rows = [(f"images/{row}.png", "ab"[row % 2], "xyz"[row % 3]) for row in range(30)]
        csv.writer(file).writerows([("file", "label", "site"), *rows])
    for dataset in (str(table), str(tmp_path)):
        assert inputs_of(dataset=dataset).site_names == ["x", "y", "z"]
    for keys in ({"num_clients": 5}, {"dirichlet_alpha": 1.0}, {"partition": "dirichlet"}):
        assert inputs_of(dataset=str(table), **keys).config.partition == "dirichlet"


def test_a_small_folder_gets_as_many_clients_as_it_fills(tmp_path):
    folder = write_images(tmp_path, {"train/a": 20, "train/b": 20, "test/a": 1}, 8)
    assert [len(rows) for rows in inputs_of(dataset=folder).rows] == [10] * 4
    assert inputs_of().config.num_clients == 100


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ("sgd", 0.1, "dataset")),
        ({"dp-level": "image"}, ("sgd", 0.1, "half")),
        ({"optimizer": "adamw"}, ("adamw", 1e-3, "dataset")),
        ({"model": "resnet18"}, ("adamw", 1e-3, "model")),
        ({"model": "vit-small"}, ("adamw", 2e-5, "model")),
        ({"model": "vit-small", "learning-rate": 3e-5}, ("adamw", 3e-5, "model")),
        ({"model": "vit-small", "learning-rate": 0.03}, ("sgd", 0.03, "model")),
        ({"model": "vit-small", "momentum": 0.9, "normalization": "half"}, ("sgd", 0.001, "half")),
        ({"model": "resnet18", "strategy": "scaffold"}, ("sgd", 0.03, "model")),
        ({"model": "resnet18", "train-only": "head"}, ("sgd", 0.1, "model")),
        ({"model": "resnet18", "head-start": "ridge"}, ("adamw", 5e-5, "model")),
        ({"model": "resnet18", "train-only": "lora"}, ("adamw", 5e-4, "model")),
        ({"model": "vit-small", "train-only": "lora"}, ("adamw", 1e-4, "model")),
        ({"model": "resnet18", "pretrained": False}, ("sgd", 0.1, "dataset")),
    ],
)
def test_the_optimizer_and_the_normalization_suit_the_first_weights(keys, expected):
    config = settle(Config.parse(keys))
    assert (config.optimizer, config.learning_rate, config.normalization) == expected
    assert settle(config) == config


def test_photos_are_cached_once_at_the_size_that_the_model_sees(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDFLOWER_CACHE", str(tmp_path / "cache"))
    inputs = inputs_of(dataset=write_photos(tmp_path / "photos"), model="resnet18")
    assert inputs.dataset.train.images.shape[1:] == (224, 224, 3)
    assert inputs.normalization == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert load_dataset(inputs.data_config).fingerprint == inputs.dataset.fingerprint
    assert load_dataset(inputs.config.replace(image_size=224, input_size=224)).image_size == 224
    assert len(list(cache_folder().glob("datasets/*/manifest.json"))) == 1
    assert inputs_of(dataset=inputs.config.dataset, model="resnet18", image_size=64).image_size == 64
    assert inputs_of(dataset="devices", model="resnet18").image_size == 224
    assert inputs_of(model="resnet18").image_size == 8


def test_a_stored_run_keeps_the_size_at_which_it_was_cached(tmp_path):
    config = settle(Config.parse({"dataset": write_photos(tmp_path), "model": "resnet18"}))
    info = {"image_size": 128, "input_size": 224, "pixel_range": "auto"}
    assert Inputs.load(config, [np.arange(2)] * 2, info).image_size == 128


def test_each_run_of_a_study_chooses_for_itself(sites, tmp_path):
    (file := tmp_path / "sweep.toml").write_text('[axes]\nmodel = ["cnn", "resnet18"]\nnum-clients = [4, 200]')
    found = [(run.optimizer, run.deciding_settings()["clients-per-round"]) for run in read_sweep(file).runs.values()]
    assert found == [("sgd", 4), ("sgd", 20), ("adamw", 4), ("adamw", 20)]
    runs = comparison_study(Config.parse({"dataset": sites}), ["ring"], 1).runs.values()
    assert [(run.partition, run.num_clients, run.clients_per_round) for run in runs] == [
        ("natural", 4, count) for count in (0, 3, 4)
    ]


def test_twin_runs_find_an_image_that_no_client_holds():
    study = twin_study(Config.parse({"num-clients": 2}), [1.0], [], 1, 1)
    original, twin = (np.concatenate(Inputs.load(config).rows) for config in study.runs.values())
    assert len(set(twin.tolist()) - set(original.tolist())) == 1


def test_presets_and_their_sweeps_leave_nothing_to_choose():
    configs = [load_config(file) for file in preset_folder().glob("*.toml") if file.stem != "digits-gossip"]
    configs += [config for name in ("cpu-collapse", "transformers-s2") for config in read_sweep(name).runs.values()]
    for config in configs:
        unread = {*config.unread_keys(), *(["fraction-train"] if config.clients_per_round else [])}
        assert not [key for key in KEYS if config.is_auto(key) and key not in unread]
        assert not config.dirichlet_disjoint
