"""The published methods in examples/, against their papers' equations in plain PyTorch.

Each local step takes all of a client's images, so the calculation needs nothing of the product's batches.
"""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from fedflower.base.errors import InputError, RunError
from fedflower.base.seeds import generator
from fedflower.config import Config
from fedflower.data import load_dataset
from tests.support import ROOT, in_process
from tests.support.plugins import perceptron

CLIENTS, ROUNDS, RATE = 6, 4, 0.2
SETTINGS = {
    "model": "tests.support.plugins:perceptron", "num-clients": CLIENTS, "clients-per-round": 3,
    "samples-per-client": 40, "dirichlet-alpha": 0.3, "num-server-rounds": ROUNDS, "local-epochs": 3,
    "batch-size": 64, "learning-rate": RATE, "lr-decay": 1.0, "weight-decay": 0.0, "clip-norm": 0.0,
    "precision": "float64", "normalization": "half", "report": False,
}  # fmt: skip


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


class ByHand:
    """A finished run's first model and split, with plain gradient descent on them."""

    def __init__(self, run):
        self.run, self.module = run, perceptron(10).double()
        self.first, self.final = (self._weights(name) for name in ("checkpoint/initial", "model"))
        train = load_dataset(Config()).train
        images = torch.tensor(np.array(train.images)).permute(0, 3, 1, 2).double() / 127.5 - 1
        self.data = [(images[rows], torch.tensor(train.labels[rows]).long()) for rows in run.partition]
        self.sampled = [line["clients"] for line in run.metrics]

    def _weights(self, name):
        self.module.load_state_dict(load_file(self.run.path / f"{name}.safetensors"))
        return parameters_to_vector(self.module.parameters()).detach()

    def loss(self, weights, client, rows=slice(None)):
        shapes = {name: parameter.shape for name, parameter in self.module.named_parameters()}
        pieces = weights.split([shape.numel() for shape in shapes.values()])
        tensors = {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
        images, labels = self.data[client]
        return cross_entropy(torch.func.functional_call(self.module, tensors, images[rows]), labels[rows])

    def train(self, weights, client, further=lambda weights: 0, batches=(slice(None),) * 3):
        for rows in batches:
            weights = weights - RATE * (torch.func.grad(self.loss)(weights, client, rows) + further(weights))
        return weights

    def agrees(self, expected):
        assert (expected - self.first).abs().max() > 0.01
        torch.testing.assert_close(self.final, expected, rtol=0, atol=1e-6)


def test_fed_dyn(tmp_path):
    alpha, settings = 0.3, {"strategy": "fed_dyn:FedDyn", "strategy-options": "alpha=0.3"}
    hand = ByHand(in_process.run(tmp_path / "run", SETTINGS | settings))
    model, h = hand.first, 0
    gradients = [torch.zeros_like(model)] * CLIENTS
    for clients in hand.sampled:
        trained = {k: hand.train(model, k, lambda w: alpha * (w - model) - gradients[k]) for k in clients}  # noqa: B023
        for client, weights in trained.items():
            gradients[client] = gradients[client] - alpha * (weights - model)
        h = h - alpha / CLIENTS * sum(weights - model for weights in trained.values())
        model = sum(trained.values()) / len(trained) - h / alpha
    assert len({client for clients in hand.sampled for client in clients}) < sum(map(len, hand.sampled))
    hand.agrees(model)


def test_fed_nova(tmp_path):
    # Holding images out leaves clients of unequal sizes, which then take unequal numbers of steps.
    settings = {"strategy": "fed_nova:FedNova", "validation-share": 0.5, "batch-size": 5, "local-epochs": 1}
    hand = ByHand(run := in_process.run(tmp_path / "run", SETTINGS | settings))
    model, lengths = hand.first, set()
    for number, clients in enumerate(hand.sampled, 1):
        sizes, direction, effective_steps = {k: len(run.partition[k]) for k in clients}, 0, 0
        for client, size in sizes.items():
            order = generator(0, "train", number, client).permutation(size)
            batches, share = torch.tensor(order).split(5), size / sum(sizes.values())
            direction += share * (hand.train(model, client, batches=batches) - model) / len(batches)
            effective_steps += share * len(batches)
            lengths.add(len(batches))
        model = model + effective_steps * direction
    assert len(lengths) > 1
    hand.agrees(model)


def test_power_of_choice(tmp_path):
    settings = {"strategy": "power_of_choice:PowerOfChoice", "strategy-options": "candidates=5"}
    hand = ByHand(run := in_process.run(tmp_path / "run", SETTINGS | settings))
    model = hand.first
    for line in run.metrics:
        candidates = line["transfers"]["clients"]
        worst = sorted(sorted(candidates, key=lambda client: -hand.loss(model, client))[:3])
        assert (len(candidates), line["clients"]) == (5, worst)
        assert line["bytes_total"] == (5 + 2 * 3) * run.info["model_bytes"]
        model = sum(hand.train(model, client) for client in worst) / 3
    hand.agrees(model)


def test_ifca(tmp_path):
    settings = {"strategy": "ifca:Ifca", "strategy-options": "clusters=3", "clients-per-round": CLIENTS}
    hand = ByHand(run := in_process.run(tmp_path / "run", SETTINGS | settings))
    # The product's vector has zeros between tensors, at multiples of 16.
    places = np.r_[0:2304, 2304:2316, 2320:2440, 2448:2458]
    factors = generator(0, "clusters").uniform(0.5, 1.5, (2, 2458))[:, places]
    models = [hand.first, *(hand.first * torch.tensor(factors))]
    for _ in range(ROUNDS):
        members = [[], [], []]
        for client in range(CLIENTS):
            best = int(np.argmin([hand.loss(model, client) for model in models]))
            members[best].append(hand.train(models[best], client))
        models = [sum(own) / len(own) if own else kept for own, kept in zip(members, models, strict=True)]
        models = [models[index] for index in np.argsort([-len(own) for own in members], kind="stable")]
    assert sum(map(bool, members)) > 1
    hand.agrees(models[0])
    assert (run.metrics[-1]["bytes_uploaded"], run.metrics[-1]["bytes_total"]) == (6 * 8 * 2458, 6 * 4 * 8 * 2458)


def test_a_private_run_tells_no_loss(tmp_path):
    private = SETTINGS | {"dp-level": "image", "precision": "float32", "dp-epsilon": 50.0}
    with pytest.raises(InputError, match="No noise protects the answers to 'loss'"):
        in_process.run(tmp_path / "asks", private | {"strategy": "power_of_choice:PowerOfChoice"})
    assert json.loads((tmp_path / "asks" / "run.json").read_text())["status"] == "failed"
    with pytest.raises(RunError, match="No noise protects a loss"):
        in_process.run(tmp_path / "picks", private | {"strategy": "ifca:Ifca"})
