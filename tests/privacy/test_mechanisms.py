"""Clipping, noise and sampling, measured from outside. The noise has no seed, so each limit is six deviations wide."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from fedflower.base.errors import InputError
from fedflower.experiment.worker import Task, Worker
from fedflower.rules import LocalRule
from fedflower.strategies import Fleet
from tests.support.experiments import prepare

# One plain step of size 1 on all of a client's images, so that the model moves by the private gradient.
ONE_STEP = {
    "dp-level": "image", "dp-clip": 0.05, "batch-size": 300, "local-epochs": 1, "learning-rate": 1.0, "num-clients": 2,
    "weight-decay": 0.0, "clip-norm": 0.0, "precision": "float64", "augment": "none",
}  # fmt: skip
FAINT = 1e-12


def moved(experiment, rows, noise, dataset=None, count=0):
    network, start = experiment.network, experiment.network.arrays()["weights"].copy()
    worker = Worker(experiment.config, network, dataset or experiment.inputs.dataset, (0.5,) * 3, (0.5,) * 3)
    trained = worker.train(Task(0, 1, np.array(rows, int), {"weights": start}, {}, None, noise, count))
    assert set(trained.metrics) == {"num-examples", "images", "seconds_training"}
    change = start - trained.model["weights"]
    network.load({"weights": start})
    return change


def test_the_step_is_the_mean_of_each_images_clipped_gradient():
    experiment, rows = prepare(**ONE_STEP | {"dp-clip": 13.0}), range(270)
    model, split, total, norms = copy.deepcopy(experiment.network.module), experiment.inputs.dataset.train, 0, []
    for row in rows:
        image = torch.tensor(split.images[row]).permute(2, 0, 1)[None].double() / 127.5 - 1
        loss = functional.cross_entropy(model(image), torch.tensor([split.labels[row]]))
        gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])
        norms.append(float(gradient.norm()))
        total += gradient * min(1, 13 / norms[-1])
    assert min(norms) < 13 < max(norms)
    found, expected = moved(experiment, rows, FAINT), total.numpy() / len(rows)
    # The flat weights have an order of their own, and gaps.
    assert np.sort(found) == pytest.approx(np.sort(np.pad(expected, (0, len(found) - len(expected)))), abs=1e-6)


def test_one_image_moves_the_clipped_sum_by_no_more_than_the_bound():
    experiment = prepare(**ONE_STEP)
    dataset, whole = experiment.inputs.dataset, 20 * moved(experiment, range(20), FAINT)
    assert 0.049 < np.linalg.norm(whole - 19 * moved(experiment, range(19), FAINT)) <= 0.05
    images, labels = dataset.train.images.copy(), dataset.train.labels.copy()
    images[19], labels[19] = 255 - images[19], (labels[19] + 1) % 10
    other = replace(dataset, train=replace(dataset.train, images=images, labels=labels))
    assert 0.01 < np.linalg.norm(whole - 20 * moved(experiment, range(20), FAINT, other)) <= 2 * 0.05


def test_the_noise_has_its_spread_and_never_repeats():
    experiment = prepare(**ONE_STEP)
    first, second = (moved(experiment, range(20), 3.0) - moved(experiment, range(20), FAINT) for _ in range(2))
    chance = 6 / np.sqrt(len(first))
    assert first.std() == pytest.approx(3.0 * 0.05 / 20, chance)
    assert abs(first.mean()) < chance * first.std()
    assert abs(np.corrcoef(first, second)[0, 1]) < chance


@pytest.mark.parametrize("images", [0, 50, 51, 64, 65])
def test_the_length_of_an_update_follows_the_noised_count_alone(images):
    change = moved(prepare(**ONE_STEP | {"batch-size": 64}), range(images), 1000.0, count=70)
    # Two steps, each divided by 35.
    assert change[change != 0].std() == pytest.approx(np.sqrt(2) * 1000 * 0.05 / 35, 6 / np.sqrt(2 * len(change)))


def test_batches_are_poisson_samples():
    experiment = prepare(**ONE_STEP | {"batch-size": 25})
    worker = Worker(experiment.config, experiment.network, experiment.inputs.dataset, (0.5,) * 3, (0.5,) * 3)
    trainer = worker._trainer(Task(0, 1, np.arange(100), {}, {}, noise_multiplier=1.0), {})
    sizes = np.array([len(trainer.draw_batch()) for _ in range(4000)])
    assert (sizes.mean(), sizes.var()) == (pytest.approx(25, abs=0.5), pytest.approx(100 * 0.25 * 0.75, 0.15))


def test_every_weight_that_an_image_can_reach_gets_noise_and_no_other_moves():
    resnet = ONE_STEP | {"model": "resnet18-gn", "input-size": 32, "precision": "float32"}
    fast, stock, head = (prepare(**resnet | more) for more in ({}, {"fast-path": False}, {"train-only": "head"}))
    change = moved(fast, [], 1.0, count=2)
    for segment in fast.network.parameters:
        assert np.mean(change[segment.span] != 0) == pytest.approx(1 - fast.network.is_dormant(segment), abs=0.02)
    assert np.count_nonzero(change) == pytest.approx(11_181_642 - 6_946_816, 1e-4)
    assert np.count_nonzero(moved(stock, range(2), 1.0)) == pytest.approx(11_181_642, 1e-4)
    assert np.count_nonzero(moved(head, range(2), 1.0)) == 512 * 10 + 10


class Peeks(LocalRule):
    private = True

    def prepare(self):
        self.trainer.data.labels.sum()


def test_a_rule_that_claims_privacy_finds_no_images():
    with pytest.raises(InputError, match="outside the private step"):
        moved(prepare(**ONE_STEP | {"local-rule": f"{__name__}:Peeks"}), range(4), 1.0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "resnet18", "pretrained": False, "input-size": 32}, "BatchNorm.*train-only = head"),
        *(({"local-rule": rule}, "outside the private step") for rule in ("moon", "fedala", "sam", "ditto")),
        ({"loss": "balanced"}, "counts a client's labels"),
        ({"dp-level": "client", "strategy": "gossip", "topology": "ring"}, "trusted server"),
        ({"dp-level": "client", "aggregator": "median"}, "same say"),
    ],
)
def test_a_guarantee_that_would_not_hold_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        prepare(**{"dp-level": "image", "num-clients": 4} | settings)


def private_server():
    experiment = prepare(**{"dp-level": "client", "dp-clip": 0.5, "num-clients": 40, "fraction-train": 0.25})
    return experiment.build_strategy(Fleet(40)), {"weights": experiment.network.flat.numpy().copy()}


def test_one_client_moves_the_clipped_sum_by_no_more_than_the_bound():
    strategy, start = private_server()
    change = np.random.default_rng(0).standard_normal(len(start["weights"]))
    change[start["weights"] == 0] = 0  # the gaps between tensors are no weights
    change /= np.linalg.norm(change)
    small, huge, opposite = ({"weights": start["weights"] + size * change} for size in (0.1, 1e6, -1e6))
    alone, whole, replaced = (strategy.clipped_sum([small, *more], start) for more in ([], [huge], [opposite]))
    distances = np.linalg.norm([alone, whole - alone, whole - replaced], axis=1)
    assert distances == pytest.approx([0.1, 0.5, 1.0], 1e-3)


def test_clients_are_a_poisson_sample_that_the_seed_does_not_decide():
    strategy, _ = private_server()
    sizes = np.array([len(strategy.select(1)) for _ in range(4000)])
    assert (sizes.mean(), sizes.var()) == (pytest.approx(10, abs=0.3), pytest.approx(40 * 0.25 * 0.75, 0.15))
