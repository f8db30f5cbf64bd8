"""A cohort against the same clients one at a time, which other tests hold to stock PyTorch."""

from functools import cache

import numpy as np
import pytest
import torch

from fedflower.config import Config
from fedflower.data import load_dataset
from fedflower.experiment.cohorts import why_one_at_a_time
from fedflower.experiment.worker import Task, Worker
from fedflower.models.architectures import Architecture
from fedflower.models.network import Network
from fedflower.rules import FedProx
from tests.support.experiments import prepare

BASE = {"precision": "float64", "batch-size": 4, "local-epochs": 2, "learning-rate": 0.02, "clip-norm": 3.0}
RESNET = {"model": "resnet18-gn", "input-size": 32, "local-epochs": 1}
VIT = {"model": "tests.support.models:tiny_vit", "input-size": 32}
SIZES = (3, 9, 0, 6)  # a short batch, more steps than the others, no images, and a short last batch


@cache
def network_of(model, size, fast=True, precision="float64"):
    torch.manual_seed(0)
    architecture = Architecture(model, 10, size)
    network = Network(architecture.build(), architecture, fast, precision=precision)
    return network, network.flat.numpy().copy()


def trained(settings, cohort_size, sizes=SIZES, rounds=3, corrects=False, spoilt=None):
    """Every client starts from weights of its own, and goes on from its own model and state."""
    config = Config.parse(BASE | settings | {"cohort-size": cohort_size})
    network, first = network_of(config.model, config.input_size or 8, config.fast_path, config.precision)
    worker = Worker(config, network, load_dataset(config), (0.3,) * 3, (0.4,) * 3)
    assert worker.cohort_size == cohort_size
    rows = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    models = [first * (np.nan if client == spoilt else 1 + client / 50) for client in range(len(sizes))]
    states, metrics = [{} for _ in sizes], []
    for number in range(1, rounds + 1):
        corrections = [{"weights": first * client / 10} if corrects else None for client in range(len(sizes))]
        tasks = [Task(c, number, rows[c], {"weights": models[c]}, states[c], corrections[c]) for c in range(len(sizes))]
        for client, result in enumerate(worker.train_cohort(tasks)):
            models[client], states[client] = result.model["weights"].copy(), result.state
            metrics.append({**result.metrics, "rate_sum": result.rate_sum, "seconds_training": 0})
    assert not np.allclose(models[0], first, atol=1e-5, rtol=0)
    return models, states, metrics


def assert_same(settings, cohort_size=4, **options):
    (models, states, metrics), expected = trained(settings, cohort_size, **options), trained(settings, 1, **options)
    for client, model in enumerate(models):
        assert np.abs(model - expected[0][client]).max() < 1e-10
    torch.testing.assert_close(states, expected[1], atol=1e-10, rtol=0)
    assert metrics == [pytest.approx(each, abs=1e-10) for each in expected[2]]


@pytest.mark.parametrize("rule", ["plain", "fedprox", "sam"])
@pytest.mark.parametrize("model", [{}, VIT, pytest.param(RESNET, marks=pytest.mark.slow)], ids=["cnn", "vit", "resnet"])
def test_a_cohort_equals_single_clients_of_unequal_sizes(model, rule):
    assert_same(model | {"local-rule": rule, "fedprox-mu": 0.5, "sam-radius": 0.05})


@pytest.mark.parametrize(
    "settings",
    [
        {"momentum": 0.9, "keep-optimizer": True, "lr-schedule": "cosine"},
        {"optimizer": "adamw", "learning-rate": 0.001, "keep-optimizer": True},
        {"momentum": 0.5, "clip-norm": 0.0, "weight-decay": 0.0, "lr-schedule": "inverse-step"},
        {"loss": "balanced", "local-steps": 5},
        {"augment": "crop-flip", "input-size": 32},
        {"augment": "resized-crop", "input-size": 40},
        {"fast-path": False, "eval-clients": True, "eval-samples": 30},
        {"faulty-clients": "1", "fault": "wrong-labels"},
        {"faulty-clients": "1", "fault": "noise"},
        {"dp-level": "client"},
        {"model": "tests.support.models:distilled", "input-size": 32},
        RESNET | {"input-size": 16, "local-steps": 1},
        pytest.param(RESNET | {"fast-path": False, "local-steps": 1}, marks=pytest.mark.slow),
    ],
    ids=lambda settings: ",".join(map(str, settings.values())),
)
def test_each_setting_acts_on_each_client_by_itself(settings):
    is_large = settings.get("model") == "resnet18-gn"
    assert_same(settings, **({"sizes": (3, 5), "rounds": 1} if is_large else {}))


def test_a_strategys_corrections_reach_their_own_clients():
    assert_same({}, cohort_size=3, corrects=True)


@pytest.mark.parametrize("model", [{"input-size": 32}, VIT, RESNET], ids=["cnn", "vit", "resnet"])
def test_in_float32_a_diverged_client_spares_its_cohort(model):
    settings, options = model | {"precision": "float32", "local-steps": 2}, {"sizes": (3, 4, 8), "rounds": 1}
    models, expected = trained(settings, 3, spoilt=1, **options)[0], trained(settings, 1, **options)[0]
    assert np.isnan(models[1]).any()
    assert max(np.abs(models[client] - expected[client]).max() for client in (0, 2)) < 1e-4


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"local-rule": "moon"}, "local-rule = moon has no step for a cohort"),
        ({"local-rule": "label_smoothing:LabelSmoothing"}, "has no step for a cohort"),
        ({"dp-level": "image"}, "dp-level = image"),
        ({"train-only": "head"}, "train-only = head"),
        ({"strategy": "cyclic"}, "the model of the one before"),
        ({"strategy": "pooled"}, "one client holds all"),
        ({"model": "tests.support.models:convolutional"}, "can be stacked"),
        ({"model": "tests.support.models:dropping_vit", "input-size": 32}, "dropout"),
    ],
)
def test_what_no_cohort_serves_goes_one_at_a_time(settings, reason):
    experiment = prepare(**settings, **{"cohort-size": 4})
    config, network = experiment.config, experiment.network
    assert reason in why_one_at_a_time(config, network, config.traits)
    assert Worker(config, network, experiment.inputs.dataset, (0,) * 3, (1,) * 3).cohort_size == 1


def test_a_rule_does_not_inherit_a_step_for_cohorts_that_would_skip_its_own_hooks():
    class Own(FedProx):
        def finish(self):
            self.network.flat.zero_()

    assert (FedProx.trains_cohorts, Own.trains_cohorts) == (True, False)
