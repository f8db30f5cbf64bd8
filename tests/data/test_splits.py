"""How rows are dealt to clients, against the papers' descriptions and closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import describe_split, label_counts, split_clients
from tests.support.numbered_rows import CIFAR_SHAPED, labelled

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)
class_sizes = st.lists(st.integers(0, 40), min_size=1, max_size=12).filter(any)
alphas = st.sampled_from([1e-4, 0.01, 0.1, 1.0, 1e6])
seeds = st.integers(0, 2**32 - 1)


def split(dataset, **keys):
    return split_clients(Config.parse({"dirichlet_disjoint": False} | keys), dataset)


def distinct(rows):
    return len(set(np.concatenate(rows).tolist()))


@quick
@given(class_sizes, st.sampled_from(["dirichlet", "labels", "iid"]), alphas, seeds, st.data())
def test_every_client_gets_an_equal_share_of_real_rows(sizes, partition, alpha, seed, data):
    clients = data.draw(st.integers(1, sum(sizes)))
    keys = {"partition": partition, "dirichlet_alpha": alpha, "seed": seed, "labels_per_client": 1}
    rows = split(labelled(sizes), num_clients=clients, **keys)
    assert [len(held) for held in rows] == [sum(sizes) // clients] * clients
    assert all(held.dtype == np.int64 and held.min() >= 0 and held.max() < sum(sizes) for held in rows)


@quick
@given(class_sizes, st.sampled_from(["dirichlet", "iid"]), alphas, seeds, st.data())
def test_disjoint_splits_deal_no_row_twice(sizes, partition, alpha, seed, data):
    clients = data.draw(st.integers(1, sum(sizes)))
    keys = {"partition": partition, "dirichlet_alpha": alpha, "seed": seed, "dirichlet_disjoint": True}
    assert distinct(split(labelled(sizes), num_clients=clients, **keys)) == sum(sizes) // clients * clients


@quick
@given(class_sizes, st.sampled_from(["dirichlet", "labels", "iid"]), alphas, seeds, st.integers(1, 30))
def test_a_smaller_population_is_a_prefix(sizes, partition, alpha, seed, size):
    keys = {"partition": partition, "dirichlet_alpha": alpha, "seed": seed, "labels_per_client": 1}
    few, many = (split(labelled(sizes), num_clients=count, samples_per_client=size, **keys) for count in (5, 12))
    np.testing.assert_array_equal(few, many[:5])


@quick
@given(class_sizes, alphas, seeds)
def test_a_pool_is_used_up_before_it_restarts(sizes, alpha, seed):
    dataset = labelled(sizes)
    rows = split(dataset, num_clients=20, samples_per_client=9, dirichlet_alpha=alpha, seed=seed)
    uses = np.bincount(np.concatenate(rows), minlength=sum(sizes))
    assert all(np.ptp(uses[dataset.train.labels == label]) <= 1 for label in np.flatnonzero(sizes))


@pytest.mark.parametrize("alpha", [1e-4, 0.1, 1.0, 100.0])
def test_dirichlet_skew_has_its_closed_form(alpha):
    rows = split(CIFAR_SHAPED, num_clients=2000, samples_per_client=100, dirichlet_alpha=alpha)
    counts = label_counts(CIFAR_SHAPED, rows)
    same_class = (counts * (counts - 1)).sum(axis=1).mean() / (100 * 99)  # the chance for two of a client's images
    assert same_class == pytest.approx((alpha + 1) / (10 * alpha + 1), rel=0.03)
    assert counts.mean(axis=0) == pytest.approx([10] * 10, rel=0.2)


@pytest.mark.parametrize("partition", ["dirichlet", "labels", "iid"])
def test_the_seed_decides_the_split(partition):
    first, again, other = (split(CIFAR_SHAPED, partition=partition, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("clients", "size", "expected"),
    [(10, 0, 50_000), (100, 0, 50_000), (10, 500, 5000), (20, 1000, 20_000), (50, 500, 25_000), (100, 1000, 50_000)],
)
def test_consecutive_labels_use_the_expected_images(clients, size, expected):
    rows = split(CIFAR_SHAPED, partition="labels", num_clients=clients, samples_per_client=size)
    assert distinct(rows) == expected
    assert all(distinct([held]) == len(held) for held in rows)


def test_consecutive_labels_wrap_and_put_the_remainder_first():
    rows = split(CIFAR_SHAPED, partition="labels", num_clients=20, samples_per_client=10)
    assert label_counts(CIFAR_SHAPED, rows)[18].tolist() == [2, 2, 0, 0, 0, 0, 0, 0, 3, 3]


def test_the_largest_population_wraps():
    rows = split(CIFAR_SHAPED, num_clients=20_000, samples_per_client=100)
    assert describe_split(rows) == (
        "20,000 clients, 100 images each; 50,000 distinct images of 2,000,000 dealt; no client is empty"
    )


def test_natural_clients_may_be_empty():
    dataset = replace(labelled([2, 2]), owners=np.array([2, 0, 2, 2]), owner_names=("a", "b", "c", "d"))
    rows = split(dataset, partition="natural", num_clients=4)
    assert [held.tolist() for held in rows] == [[1], [], [0, 2, 3], []]
    assert label_counts(dataset, rows).sum(axis=1).tolist() == [1, 0, 3, 0]
    assert describe_split(rows).endswith("2 clients are empty")
    with pytest.raises(InputError, match="Set num-clients = 4"):
        split(dataset, partition="natural", num_clients=5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_clients": 11}, "exceeds the 10 training images"),
        ({"num_clients": 4, "samples_per_client": 3, "dirichlet_disjoint": True}, "needs 12 images"),
        ({"num_clients": 2, "partition": "labels"}, "labels-per-client = 4 exceeds the 2 classes"),
        ({"num_clients": 20_000, "samples_per_client": 10**7}, "the limit is"),
        ({"partition": "natural"}, "per client"),
    ],
)
def test_impossible_splits_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        split(labelled([5, 0, 5]), **keys)
