"""Parts as a researcher would write them."""

from collections import deque
from itertools import count

import numpy as np

from fedflower.rules import LocalRule
from fedflower.strategies import Aggregator, Average, FedAvg, Gossip, Turn


class Plain(FedAvg):
    pass


class SlowMomentum(FedAvg):
    """It has state in attributes, and a result in float64."""

    def __init__(self, fleet, fraction_train=1.0, clients_per_round=0, weighting="uniform", beta=0.3):
        super().__init__(fleet, fraction_train, clients_per_round, weighting)
        self.beta, self.history, self.rng = beta, deque(maxlen=2), np.random.default_rng(0)

    def combine(self, server_round, updates):
        if (model := super().combine(server_round, updates)) is None:
            return None
        self.history.append(model["weights"].astype(np.float64))
        share = self.beta * self.rng.random()
        return model | {"weights": (1 - share) * self.history[-1] + share * self.history[0]}


class Choosy(Gossip):
    """Each client listens to one neighbour only."""

    def mixing_row(self, client, server_round):
        return np.array([client, (client + 1) % self.fleet.num_clients]), np.array([0.5, 0.5])


class KeepsAFile(FedAvg):
    def begin(self, model):
        super().begin(model)
        self.numbers = count()


class Smoothed(Aggregator):
    """Remembers its last result."""

    last = None

    def aggregate(self, models):
        mixed = models.weighted_sum()
        weights = mixed["weights"] if self.last is None else 0.9 * mixed["weights"] + 0.1 * self.last
        self.last = weights
        return mixed | {"weights": weights}


class Careless(Aggregator):
    """Its counter is shared by all runs of a process, and it adds to weights that it says it keeps exact."""

    exact_on_fast_path = True
    calls = count()

    def combine(self, values, weights):
        return weights @ values + 1e-3 + 1e-5 * (next(self.calls) % 1000)


class Detached(LocalRule):
    """Its penalty has no gradient, and it has forgotten to say that it personalises."""

    def loss(self, images, labels):
        return super().loss(images, labels) + self.network.flat.detach().square().sum()

    def personalise(self):
        self.network.flat.zero_()


class Unasked(Turn):
    def answer(self, question):
        return {}


class PassesItsHookBy(FedAvg):
    client_turn = Unasked

    def combine(self, server_round, updates):
        average = Average()
        for update in updates:
            average.add(update.model)
        return average.result() if average.weight else None

    def next_model(self, aggregate):
        return aggregate | {"weights": 0 * aggregate["weights"]}
