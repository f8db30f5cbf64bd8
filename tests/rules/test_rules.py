"""Each rule and recipe against its definition, written out here with plain PyTorch in float64.

A client's images fit in one batch, so that their order does not matter.
"""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from fedflower.config import Config
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.preparation import Experiment
from fedflower.experiment.worker import Task, Worker, structure_of
from fedflower.rules import RULES
from fedflower.training.schedules import learning_rate
from fedflower.training.scoring import rows_like

ROWS = np.arange(12)
RECIPE = {
    "model": "tests.support.plugins:perceptron",
    "precision": "float64",
    "local_epochs": 3,
    "batch_size": 12,
    "learning_rate": 0.1,
    "lr_decay": 1.0,
    "weight_decay": 0.0,
    "clip_norm": 0.0,
}


class Client:
    def __init__(self, **settings):
        inputs = Inputs.load(Config.parse(RECIPE | settings))
        self.experiment = Experiment.prepare(inputs, inputs.classes)
        self.worker = Worker(inputs.config, self.experiment.network, inputs.dataset, [0.0] * 3, [1.0] * 3)
        self.images = torch.tensor(inputs.dataset.train.images[ROWS] / 255).permute(0, 3, 1, 2)
        self.labels = torch.tensor(inputs.dataset.train.labels[ROWS])
        self.first, self.state = self.experiment.first_model, {}
        self.other = self.first | {"weights": self.first["weights"] * 0.8}

    def train(self, model, server_round=1, rows=ROWS):
        outcome = self.worker.train(Task(0, server_round, rows, model, copy.deepcopy(self.state)))
        self.state, self.metrics = copy.deepcopy(outcome.state), outcome.metrics
        self.returned = copy.deepcopy(outcome.model)
        return self.stock(outcome.model)

    def personalised(self, model):
        self.worker.score_personalised(Task(0, 9, ROWS, model, copy.deepcopy(self.state)))
        return self.stock(self.experiment.network.arrays())

    def stock(self, model):
        network = self.experiment.network
        return network.architecture.with_state(network.stock_state(model, self.experiment.initial_state))

    def loss(self, model):
        return cross_entropy(model(self.images), self.labels)

    def descend(self, model, loss=None, steps=3, parameters=None, optimizer=None, clip=None):
        optimizer = optimizer or torch.optim.SGD(parameters or model.parameters(), lr=0.1)
        for _ in range(steps):
            model.zero_grad()
            (loss or self.loss)(model).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
        return model


def vector(model):
    return parameters_to_vector(model.parameters())


def assert_same(found, expected, tolerance=1e-12):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ({"momentum": 0.9}, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.05)),
        ({"optimizer": "adamw"}, lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.05)),
    ],
)
def test_optimizers_clip_decay_and_keep_their_moments(settings, make, keep):
    client = Client(**settings, weight_decay=0.05, clip_norm=0.3, keep_optimizer=keep)
    client.train(client.first)
    expected = client.stock(client.first)
    client.descend(expected, optimizer=(optimizer := make(expected.parameters())), clip=0.3)
    client.descend(expected, optimizer=optimizer if keep else make(expected.parameters()), clip=0.3)
    assert_same(client.train(client.returned, 2), expected, 1e-9)


def test_under_cyclic_transfer_the_moments_travel_with_the_model():
    client = Client(strategy="cyclic", momentum=0.9, keep_optimizer=True)
    client.train(client.first)
    assert client.state == {}
    expected = client.stock(client.first)
    client.descend(expected, steps=6, optimizer=torch.optim.SGD(expected.parameters(), 0.1, momentum=0.9))
    assert_same(client.train(client.returned), expected)


@pytest.mark.parametrize(
    ("settings", "place", "expected"),
    [
        ({}, (3, 7, 10), 0.1 * 0.998**2),
        ({"lr_schedule": "inverse-step"}, (1, 0, 10), 0.1),
        ({"lr_schedule": "inverse-step"}, (3, 4, 10), 0.1 / 25),
        ({"lr_schedule": "cosine", "num_server_rounds": 100}, (1, 9, 16), 0.1 * 10 / 100),
        ({"lr_schedule": "cosine", "num_server_rounds": 100}, (54, 1, 16), 0.05),
        ({"lr_schedule": "cosine", "num_server_rounds": 100}, (100, 15, 16), 0),
        ({"lr_schedule": "cosine", "num_server_rounds": 10}, (1, 1, 4), 0.1 * 2 / 4),
    ],
)
def test_schedules(settings, place, expected):
    assert learning_rate(Config.parse(settings), *place) == pytest.approx(expected, abs=1e-15)


def test_fedprox():
    client = Client(local_rule="fedprox", fedprox_mu=0.7)
    anchor = vector(model := client.stock(client.first)).detach()
    expected = client.descend(model, lambda m: client.loss(m) + 0.35 * (vector(m) - anchor).square().sum())
    assert_same(client.train(client.first), expected)


def test_moon_contrasts_with_the_model_of_the_clients_last_turn():
    client = Client(local_rule="moon", moon_mu=2.0, moon_temperature=0.4)
    previous = client.train(client.first, 1)
    assert_same(previous, client.descend(client.stock(client.first)))
    anchors = [model[:-1](client.images).detach() for model in (client.stock(client.other), previous)]

    def loss(model):
        logits = torch.stack([torch.cosine_similarity(model[:-1](client.images), z) for z in anchors], 1) / 0.4
        return client.loss(model) + 2.0 * cross_entropy(logits, torch.zeros(12, dtype=torch.long))

    assert_same(client.train(client.other, 4), client.descend(client.stock(client.other), loss))


@pytest.mark.parametrize(("unit", "adapted"), [("module", ["3.weight", "3.bias"]), ("tensor", ["3.bias"])])
def test_fedala(unit, adapted):
    # Any ten losses deviate by less than this threshold, so the first phase takes its minimum of 11 epochs.
    client = Client(local_rule="fedala", fedala_unit=unit, fedala_eta=40.0, fedala_threshold=100.0)
    own, received = client.train(client.first).state_dict(), client.stock(client.other).state_dict()
    blend = {name: torch.ones_like(own[name]) for name in adapted}

    def blended():
        model = client.stock(client.other)
        model.load_state_dict({n: own[n] + w * (received[n] - own[n]) for n, w in blend.items()}, strict=False)
        return model

    for number, epochs in ((2, 11), (3, 1)):
        for _ in range(epochs):
            client.loss(model := blended()).backward()
            for name in adapted:
                step = 40 * model.get_parameter(name).grad * (received[name] - own[name])
                blend[name] = (blend[name] - step).clamp(0, 1)
        assert any((weights < 0.99).any() for weights in blend.values())
        assert_same(client.personalised(client.other), blended())
        assert_same(found := client.train(client.other, number), client.descend(blended()))
        own = found.state_dict()


@pytest.mark.parametrize(("poison", "adapting_epochs"), [(1.0, 15), (math.nan, 1)])
def test_fedalas_first_phase_is_bounded(poison, adapting_epochs):
    client = Client(local_rule="fedala", fedala_threshold=0.0, fedala_max_epochs=15)
    client.train(client.first)
    client.train({"weights": client.other["weights"] * poison}, 2)
    assert client.metrics["images"] == 12 * (adapting_epochs + 3)


def test_sam():
    client = Client(local_rule="sam", sam_radius=0.3)
    expected = client.stock(client.first)
    for _ in range(3):
        ascent = parameters_to_vector(torch.autograd.grad(client.loss(expected), expected.parameters()))
        nearby = copy.deepcopy(expected)
        nn.utils.vector_to_parameters(vector(expected) + 0.3 * ascent / ascent.norm(), nearby.parameters())
        descent = parameters_to_vector(torch.autograd.grad(client.loss(nearby), nearby.parameters()))
        nn.utils.vector_to_parameters(vector(expected) - 0.1 * descent, expected.parameters())
    assert_same(client.train(client.first), expected, 1e-10)


def test_ditto():
    client = Client(local_rule="ditto", ditto_lambda=0.6, ditto_epochs=2)
    personal = client.stock(client.first)
    for number, received in enumerate((client.first, client.other), start=1):
        assert_same(client.train(received, number), client.descend(client.stock(received)))
        anchor = vector(client.stock(received)).detach()
        client.descend(personal, lambda m, a=anchor: client.loss(m) + 0.3 * (vector(m) - a).square().sum(), steps=2)
    assert_same(client.personalised(client.first), personal)


def test_fedbabu():
    client = Client(local_rule="fedbabu", fedbabu_epochs=4, weight_decay=0.0)
    expected = client.stock(client.first)
    assert_same(client.train(client.first), client.descend(expected, parameters=list(expected[1].parameters())))
    assert_same(client.personalised(client.returned), client.descend(expected, steps=4))


def without_dropout(client):
    client.experiment.network.module[4].p = 0

    def stock(model):
        module = client.stock(model)
        module[4].p = 0
        return module

    return stock


@pytest.mark.parametrize(
    ("settings", "private"),
    [
        ({"local_rule": "fedbn"}, ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")),
        ({"batchnorm_statistics": "local"}, ("running_mean", "running_var", "num_batches_tracked")),
        ({}, ()),
    ],
)
def test_batchnorm_stays_on_the_client_where_asked(settings, private):
    client = Client(model="tests.support.plugins:with_batchnorm", **settings)
    stock, names, kept = without_dropout(client), [f"{layer}.{name}" for layer in (1, 6) for name in private], {}
    for number, received in enumerate((client.first, client.other), start=1):
        expected = stock(received)
        expected.load_state_dict(kept, strict=False)
        kept = {
            name: client_value.clone()
            for name, client_value in client.descend(expected).state_dict().items()
            if name in names
        }
        expected.load_state_dict({name: stock(received).state_dict()[name] for name in names}, strict=False)
        assert_same(client.train(received, number), expected, 1e-10)
    assert all(torch.allclose(client.personalised(client.first).state_dict()[name], kept[name]) for name in names)


@pytest.mark.parametrize(("images", "trained"), [(13, 12), (7, 7), (1, 0), (0, 0)])
def test_batchnorm_drops_a_last_batch_of_one(images, trained):
    client = Client(model="tests.support.plugins:with_batchnorm", local_epochs=1)
    client.train(client.first, rows=np.arange(images))
    assert (client.metrics["images"], client.metrics["num-examples"]) == (trained, images if trained else 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"local_rule": "moon", "moon_mu": 0},
        {"local_rule": "fedprox", "fedprox_mu": 0},
        {"local_rule": "sam", "sam_radius": 0},
        {"local_rule": "fedala", "fedala_eta": 0},
        {"local_rule": "ditto"},
    ],
)
def test_a_rule_at_zero_strength_is_plain(settings):
    models = []
    for client in (Client(batch_size=5, **settings), Client(batch_size=5)):
        client.train(client.first, 1)
        models.append(client.train(client.other, 2))
    assert_same(*models, 1e-15)


@pytest.mark.parametrize(
    "settings",
    [
        *({"local_rule": name, "momentum": 0.9} for name in RULES),
        {"optimizer": "adamw", "keep_optimizer": True, "learning_rate": 1e-4},
    ],
    ids=lambda settings: settings.get("local_rule", "adamw"),
)
def test_the_fast_path_is_exact_under_each_rule(settings):
    recipe = {"model": "fedflower.models.probe:probe", "weight_decay": 0.1, "clip_norm": 1.0, "batch_size": 4}
    models = []
    for fast in (True, False):
        client = Client(**recipe | {"fedala_layers": 3, "fedala_max_epochs": 1, "fast_path": fast} | settings)
        assert client.experiment.network.fast == bool(structure_of(client.experiment.network).dormant) == fast
        client.train(client.first, 1)
        models.append([client.train(client.other, 2), client.personalised(client.other)])
    for one, other in zip(*models, strict=True):
        assert_same(one, other, 1e-9)


def test_local_steps_win_over_epochs():
    client = Client(local_steps=2, local_epochs=9)
    assert_same(client.train(client.first), client.descend(client.stock(client.first), steps=2))
    uneven = Client(local_steps=4, batch_size=5)
    uneven.train(uneven.first)
    assert uneven.metrics["images"] == 5 + 5 + 2 + 5


def test_faulty_clients_do_what_their_fault_says():
    honest = Client(faulty_clients="1-3", fault="noise")
    first = vector(honest.stock(honest.first))
    update = vector(honest.train(honest.first)) - first
    assert_same(honest.train(honest.first), honest.descend(honest.stock(honest.first)))

    flipping = Client(faulty_clients="0,7", fault="sign-flip", fault_scale=2)
    torch.testing.assert_close(vector(flipping.train(flipping.first)), first - 2 * update)
    noisy = Client(faulty_clients="0", fault="noise")
    torch.testing.assert_close((vector(noisy.train(noisy.first)) - first - update).norm(), 10 * update.norm())
    mislabelled = Client(faulty_clients="0", fault="wrong-labels")
    mislabelled.labels = (mislabelled.labels + 1) % 10
    assert_same(mislabelled.train(mislabelled.first), mislabelled.descend(mislabelled.stock(mislabelled.first)))


def test_moon_logs_its_two_terms():
    client = Client(local_rule="moon", local_epochs=1)
    previous, received = client.train(client.first), client.stock(client.other)
    client.train(client.other, 2)
    away = torch.cosine_similarity(received[:-1](client.images), previous[:-1](client.images))
    contrastive = nn.functional.softplus((away - 1) / 0.5).mean().item()
    assert client.metrics["moon_cross_entropy"] == pytest.approx(client.loss(received).item())
    assert client.metrics["moon_contrastive_loss"] == pytest.approx(contrastive)


def test_fedala_lists_the_tensors_that_it_adapts():
    experiment = Client(local_rule="fedala").experiment
    (note,) = experiment.rule.opening_notes(experiment.config, experiment.network)
    assert "3.weight" in note and "3.bias" in note and "1.weight" not in note


def test_bf16_trains_close_to_float32():
    losses = []
    for precision in ("float32", "bf16"):
        client = Client(model="resnet18-gn", input_size=32, precision=precision, learning_rate=0.001, local_epochs=2)
        client.train(client.first)
        losses.append(client.metrics["train_loss"])
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.05)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu():
    client = Client(model="resnet18-gn", input_size=32, augment="crop-flip", clip_norm=1.0, local_rule="moon")
    inputs = client.experiment.inputs
    on_gpu = Worker(
        inputs.config, Experiment.prepare(inputs, inputs.classes, "cuda").network, inputs.dataset, [0] * 3, [1] * 3
    )
    found = client.stock(on_gpu.train(Task(0, 1, ROWS, client.first, {})).model)
    assert_same(found, client.train(client.first), 1e-8)


def test_personalised_test_images_follow_the_clients_labels():
    test_labels = np.repeat([0, 1, 2], 30)
    rows = rows_like(Config.parse({"personalised-samples": 20}), 0, np.array([0, 0, 0, 2, 7]), test_labels)
    assert np.bincount(test_labels[rows]).tolist() == [15, 0, 5]
    assert len(set(rows)) == 20


def test_a_transformer_is_clipped_once_on_a_single_image():
    client = Client(model="test_vit", pretrained=False, input_size=32, clip_norm=0.1, local_epochs=1)
    before, after = vector(client.stock(client.first)), vector(client.train(client.first, rows=ROWS[:1]))
    assert (after - before).norm().item() == pytest.approx(0.1 * 0.1, rel=1e-6)
