"""With `train-only = head`, the head alone travels in a round, and the frozen weights reach each client once."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedflower.models.backbone import Backbone
from fedflower.models.network import Network
from fedflower.training import features
from tests.support import in_process
from tests.support.images import write_images
from tests.support.real_flower import bits, finished

HEAD = {
    "model": "tests.support.plugins:with_batchnorm", "train-only": "head", "num-clients": 4, "fraction-train": 0.5,
    "samples-per-client": 30, "local-epochs": 1, "num-server-rounds": 3, "precision": "float64", "report": False,
}  # fmt: skip
HEAD_BYTES = 8 * (32 * 10 + 10)


def weights(run):
    return load_file(run.path / "model.safetensors")


@pytest.mark.parametrize(
    "method",
    [
        {"strategy": "scaffold"},
        {"strategy": "gossip", "topology": "ring", "local-rule": "ditto"},
        {"strategy": "pfedla", "transport": "arrays"},
        {"strategy": "cyclic", "momentum": 0.5, "keep-optimizer": True},
        {"server-optimizer": "adam", "local-rule": "fedala", "fedala-max-epochs": 2, "faulty-clients": "1"},
    ],
    ids=lambda method: "-".join(map(str, method.values())),
)
def test_the_model_is_that_of_a_run_in_which_all_weights_travel(tmp_path, monkeypatch, method):
    apart = in_process.run(tmp_path / "apart", HEAD | method)
    monkeypatch.setattr(Network, "hold_back_frozen", lambda network: None)
    whole = in_process.run(tmp_path / "whole", HEAD | method)
    first = load_file(apart.path / "checkpoint" / "initial.safetensors")
    changed = {name for name, array in weights(apart).items() if not np.array_equal(array, first[name])}
    assert changed == {"8.weight", "8.bias"}
    assert apart.info["model_bytes"] < whole.info["model_bytes"] and not whole.info["frozen_bytes"]
    if method.get("strategy") != "pfedla":  # its hypernetworks have a row for each layer that travels
        for name, array in weights(whole).items():
            np.testing.assert_allclose(weights(apart)[name], array, atol=1e-7)
        assert apart.metrics[-1]["test_loss"] == pytest.approx(whole.metrics[-1]["test_loss"])


def test_each_client_pays_for_the_frozen_weights_once_also_through_flower_and_a_resume(flower, tmp_path):
    queue = {"whole": HEAD | {"num-server-rounds": 6}, "half": HEAD | {"transport": "arrays"}}
    outcomes = flower.run_all(tmp_path, queue | {"rest": {"resume": str(tmp_path / "half"), "resume-rounds": 6}})
    whole, resumed = finished(outcomes["whole"]), finished(outcomes["rest"])
    assert bits(whole.path) == bits(resumed.path)
    for run in (whole, resumed):
        seen = set()
        for line in run.metrics:
            new, seen = set(line["clients"]) - seen, seen | set(line["clients"])
            assert line["bytes_total"] == 2 * 2 * HEAD_BYTES + len(new) * run.info["frozen_bytes"]
        assert len(seen) == 4 and run.info["frozen_bytes"] > 20 * HEAD_BYTES


def test_a_device_keeps_them_and_gets_them_again_if_it_loses_them(tmp_path):
    photos, carried = write_images(tmp_path / "photos", {"a": 10, "b": 10}, 8), []
    devices = [{"dataset": photos, "state-dir": str(tmp_path / name)} for name in ("north", "south")]

    def watch(message, answer):
        if "frozen" in message.content:
            carried.append((message.content["config"]["server-round"], *message.content["config"]["clients"]))
        return answer(message)

    settings = HEAD | {"dataset": "devices", "image-size": 8, "num-clients": 2, "fraction-train": 1.0}
    in_process.run(tmp_path / "run", settings | {"num-server-rounds": 2}, devices=devices, intercept=watch)
    (kept,) = (tmp_path / "south").glob("frozen-*")
    assert kept.stat().st_mode & 0o077 == 0
    kept.unlink()
    run = in_process.resume(tmp_path / "run", 4, devices=devices, intercept=watch)
    assert carried == [(1, 0), (1, 1), (3, 1)]
    assert [line["clients"] for line in run.metrics] == [[0, 1], [0, 1], [0], [0, 1]]
    assert "lacks the frozen weights" in run.metrics[2]["failures"]["1"]


@pytest.mark.parametrize("rule", ["plain", "fedprox", "moon", "fedala", "sam", "ditto", "fedbn"])
def test_cached_features_give_the_model_that_images_give(tmp_path, monkeypatch, rule):
    settings = HEAD | {"local-rule": rule, "fraction-train": 1.0, "num-server-rounds": 2, "fedala-max-epochs": 2}
    cached = in_process.run(tmp_path / "cached", settings)
    monkeypatch.setattr(Network, "linear_head", None)
    plain = in_process.run(tmp_path / "plain", settings)
    np.testing.assert_allclose(weights(cached)["8.weight"], weights(plain)["8.weight"], atol=1e-9)
    assert min(cached.metrics[-1]["client_signals"]["update_length"]) > 0


def test_the_backbone_sees_each_image_once_over_rounds_and_runs(tmp_path, monkeypatch):
    seen, call = [], Backbone.__call__
    monkeypatch.setenv("FEDFLOWER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(features, "_IMAGES_PER_COMMIT", 32)
    monkeypatch.setattr(Backbone, "__call__", lambda self, images: seen.append(len(images)) or call(self, images))
    settings = HEAD | {"fraction-train": 1.0, "samples-per-client": 48, "eval-samples": 64, "precision": "float32"}
    first = in_process.run(tmp_path / "first", settings | {"local-epochs": 2})
    assert sum(seen) == 4 * 48 + 64
    (file,) = (tmp_path / "cache" / "features").iterdir()
    assert file.stat().st_mode & 0o077 == 0
    assert bits(in_process.run(tmp_path / "again", settings | {"local-epochs": 2}).path) == bits(first.path)
    assert sum(seen) == 4 * 48 + 64

    file.write_bytes(b"damaged" * 1000)
    in_process.run(tmp_path / "other batches", settings | {"num-clients": 7, "samples-per-client": 101})
    assert bits(in_process.run(tmp_path / "mended", settings | {"local-epochs": 2}).path) == bits(first.path)
    count = sum(seen)
    in_process.run(tmp_path / "other backbone", settings | {"seed": 1})
    assert sum(seen) == count + 4 * 48 + 64


@pytest.mark.parametrize(
    "method",
    [
        {"strategy": "scaffold"},
        {"strategy": "gossip", "topology": "ring", "compression": "top-k", "top-k-share": 0.3, "local-rule": "moon"},
        {"strategy": "gradient-tracking"},
        {"strategy": "push-sum"},
        {"server-optimizer": "adam", "compression": "int8"},
        {"strategy": "pfedla"},
        {"strategy": "cyclic", "local-rule": "fedbabu", "fedbabu-epochs": 1},
        {"aggregator": "median", "compression": "sign"},
        {"dp-level": "image", "precision": "float32"},
        {"dp-level": "client"},
    ],
    ids=lambda method: "-".join(map(str, method.values())),
)
def test_adapters_change_each_layer_by_their_rank_and_nothing_else(tmp_path, method):
    settings = HEAD | {"model": "tests.support.plugins:wide_features", "train-only": "lora", "lora-rank": 2}
    settings |= {"fraction-train": 1.0, "num-server-rounds": 2, "personalised-samples": 10}
    run = in_process.run(tmp_path / "run", settings | method)
    first = load_file(run.path / "checkpoint" / "initial.safetensors")
    changes = {name: array - first[name] for name, array in weights(run).items() if not name.startswith("6.")}
    ranks = {
        name: np.linalg.matrix_rank(each.reshape(len(each), -1), 1e-5) for name, each in changes.items() if each.any()
    }
    assert ranks == {"0.weight": 2, "4.weight": 2}
    assert run.info["model_bytes"] < run.info["frozen_bytes"] / 20
