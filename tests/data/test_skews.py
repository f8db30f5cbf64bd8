"""Unequal sizes, a look per client, and partitions that the user gives."""

import json

import numpy as np
import pytest
from scipy.stats import norm

from fedflower.analysis import evaluate
from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import label_counts, load_dataset, split_clients
from fedflower.data.looks import look_of
from fedflower.experiment.inputs import Inputs
from tests.support import in_process
from tests.support.data_sets import write_images
from tests.support.numbered_rows import CIFAR_SHAPED, labelled
from tests.support.real_flower import SMALL, bits, finished

HERE = __name__


def inputs(**keys):
    return Inputs.load(Config.parse(keys))


@pytest.mark.parametrize(
    "keys",
    [
        {"partition": "iid"},
        {"partition": "dirichlet"},
        {"partition": "labels", "samples-per-client": 500, "dirichlet-disjoint": False},
    ],
)
def test_sizes_are_log_normal_and_keep_their_total(keys):
    rows, other = (split_clients(Config.parse(keys | {"size-skew": 1, "seed": s}), CIFAR_SHAPED) for s in (0, 1))
    sizes, weights = list(map(len, rows)), np.exp(norm.ppf((np.arange(100) + 0.5) / 100))
    assert sum(sizes) == 50_000 and sorted(sizes) == pytest.approx(1 + 49_900 * weights / weights.sum(), abs=1)
    assert sizes != list(map(len, other)) and sorted(sizes) == sorted(map(len, other))
    assert "samples-per-client" in keys or len(np.unique(np.concatenate(rows))) == 50_000


def test_whole_classes_are_shared_by_size():
    rows = split_clients(Config.parse({"partition": "labels", "size-skew": 1}), CIFAR_SHAPED)
    assert sorted(np.concatenate(rows)) == list(range(50_000))
    assert np.std(np.log(list(map(len, rows)))) == pytest.approx(1, abs=0.1)
    for client, counts in enumerate(label_counts(CIFAR_SHAPED, rows)):
        assert set(np.flatnonzero(counts)) == {(client + step) % 10 for step in range(4)}


def test_the_strongest_skew_leaves_no_client_empty():
    rows = split_clients(Config.parse({"size-skew": 5, "num-clients": 50}), labelled([60, 40]))
    assert min(map(len, rows)) == 1 and sorted(np.concatenate(rows)) == list(range(100))


def in_floats(look, images):
    matrix = np.reshape(look.colours, (3, 4))
    return np.array(look.tones)[np.rint(images @ matrix[:, :3].T + matrix[:, 3]).clip(0, 255).astype(int)]


def test_each_of_a_clients_images_has_its_look_however_it_is_read():
    keys = {"num-clients": 5, "validation-share": 0.2, "seed": 3}
    plain, skewed = inputs(**keys), inputs(**keys, feature_skew=0.8)
    data, before = skewed.dataset, plain.dataset
    assert all(map(np.array_equal, plain.rows + plain.validation, skewed.rows + skewed.validation))
    for client in range(5):
        held, tested = np.r_[skewed.rows[client], skewed.validation[client]], np.flatnonzero(data.test_owners == client)
        for split, original, rows in ((data.train, before.train, held), (data.test, before.test, tested)):
            seen = split.images[rows]
            assert np.mean(seen == in_floats(look_of(3, 0.8, client), original.images[rows])) > 0.999
            assert np.array_equal(seen, np.asarray(split.images)[rows]) and (seen[0] == split.images[rows[0]]).all()
            assert not np.isin(split.appearances[rows], original.appearances).any()
        shares = np.bincount(data.train.labels[held], minlength=10) / np.bincount(data.train.labels)
        assert np.bincount(data.test.labels[tested], minlength=10) == pytest.approx(
            shares * np.bincount(data.test.labels), abs=1.3
        )
    assert len({look_of(3, 0.8, client) for client in range(5)}) == 5
    colours = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), dtype=np.uint8)
    assert np.array_equal(look_of(3, 1e-9, 0).on(colours), colours)


def test_workers_train_on_the_looks_that_are_scored(tmp_path):
    """A file that has the looks in its pixels is the independent way to the same run."""
    keys = SMALL | {"model": "cnn", "normalization": "half", "num-server-rounds": 2}
    for name, more in {"trained": {}, "features": {"strategy": "ridge"}}.items():
        in_process.run(tmp_path / f"{name}-plain", keys | more)  # fills the cache of features
        skewed = in_process.run(tmp_path / name, keys | more | {"feature-skew": 1})
        data = load_dataset(skewed.config)
        arrays = {
            f"{s}_{kind}": getattr(getattr(data, s), kind) for s in ("train", "test") for kind in ("images", "labels")
        }
        np.savez(file := tmp_path / "baked.npz", **arrays)
        same = {"dataset": str(file), "partition": str(skewed.path / "partition.json")}
        baked = in_process.run(tmp_path / f"{name}-baked", keys | more | same)
        assert bits(baked.path) == bits(skewed.path) != bits(tmp_path / f"{name}-plain")
        assert baked.curve("test_loss") == skewed.curve("test_loss")
        assert evaluate(skewed).accuracy == skewed.accuracy()["final"]


def test_a_runs_partition_is_given_to_another(tmp_path):
    keys = SMALL | {"size-skew": 1, "validation-share": 0.2, "num-server-rounds": 1}
    first = in_process.run(tmp_path / "first", keys)
    file = first.path / "partition.json"
    again = inputs(partition=str(file), validation_share=0.2)
    assert [own.tolist() for own in again.rows] == first.partition and again.config.num_clients == 4
    whole = [sorted(own + held) for own, held in zip(first.partition, first.validation, strict=True)]
    assert list(map(sorted, inputs(partition=str(file), seed=9, image_size=16).rows)) == whole
    with pytest.raises(InputError, match="has 4 clients, but num-clients = 5"):
        inputs(partition=str(file), num_clients=5)
    for _ in ("with the hash", "as earlier releases wrote it"):
        inputs(partition=str(file))
        with pytest.raises(InputError, match="deals other training images"):
            inputs(partition=str(file), test_share=0.1)
        file.write_text(json.dumps({"clients": first.partition, "validation": first.validation}), "utf-16")


def by_label(labels, num_clients, rng):
    return [rng.permutation(np.flatnonzero(labels % num_clients == client)) for client in range(num_clients)]


def unseeded(labels, num_clients, rng):
    return np.array_split(np.random.default_rng().permutation(len(labels)), num_clients)


def test_a_function_deals_and_a_client_can_be_left_out():
    dealt = inputs(partition=f"{HERE}:by_label", num_clients=3, left_out_clients="1", validation_share=0.1)
    for rows in (dealt.rows, dealt.validation):
        assert [set(dealt.dataset.train.labels[own]) for own in rows] == [{0, 3, 6, 9}, set(), {2, 5, 8}]


@pytest.mark.parametrize(
    ("keys", "content", "message"),
    [
        ({}, "[[0, 1797]]", "client 0 the row 1797, and the rows run from 0 to 1796"),
        ({}, '{"clients": [[0], [-1]]}', "client 1 the row -1"),
        ({}, "[0, 1, 0]", "list of row numbers for each client"),
        ({}, "[[true, false]]", "list of row numbers for each client"),
        ({}, "[[0.5]]", "list of row numbers for each client"),
        ({}, '{"1": [0], "2": [1]}', "number its clients from 0 to 1"),
        ({}, "[[], []]", "gives no client a training image"),
        ({}, "[[0, 1", "cannot read .* as JSON"),
        ({"feature-skew": 1}, '{"clients": [[0, 1], [1]]}', "clients 0 and 1 share images"),
        ({"dataset": "photos"}, "[[0], [1]]", "read in no order of yours"),
        ({"partition": "gone.json"}, "", "cannot read gone.json"),
        ({"partition": f"{HERE}:unseeded"}, "", "deals in another way each time"),
        ({"partition": f"{HERE}:inputs"}, "", r"called with \(labels, num_clients, rng\)"),
        ({"partition": "auto", "dataset": "devices", "feature-skew": 1}, "", "devices keep their own"),
    ],
)
def test_a_partition_that_cannot_be_meant_is_refused(keys, content, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos", " ".join(f"{label}/{n}.png" for label in "ab" for n in range(5)))
    (tmp_path / "rows.json").write_text(content)
    with pytest.raises(InputError, match=message):
        inputs(**{"partition": "rows.json"} | keys)


def first_probability(evaluated):
    return evaluated.probabilities[0, 0]


@pytest.mark.slow
def test_rays_workers_and_devices_with_a_copy_see_the_same_looks(flower, tmp_path):
    keys = {"partition": f"{HERE}:by_label", "feature-skew": 1, "extra-metrics": f"{HERE}:first_probability"}
    keys = SMALL | keys | {"num-server-rounds": 2, "personalised": "on"}
    simulated = finished(flower.run_all(tmp_path, {"simulated": keys})["simulated"])
    on_devices = in_process.run(tmp_path / "devices", keys, devices=[{"state-dir": str(tmp_path / "state")}] * 4)
    assert bits(simulated.path) == bits(on_devices.path)
    for name in ("first_probability", "personalised_accuracy"):
        assert simulated.curve(name) == pytest.approx(on_devices.curve(name)) and len(simulated.curve(name)) == 2
