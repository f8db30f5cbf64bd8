"""FedDyn, from "Federated Learning Based on Dynamic Regularization" (Acar et al.). From this folder:

fedflower run --set strategy=fed_dyn:FedDyn --set strategy-options.alpha=0.1
"""

import torch
from pydantic import PositiveFloat

from fedflower.rules import LocalRule
from fedflower.strategies import Average, FedAvg


class DynamicRegularizer(LocalRule):
    def prepare(self):
        self.received = self.network.flat.clone()
        self.state.setdefault("gradient", torch.zeros_like(self.received))

    def loss(self, images, labels):
        weights = self.network.flat
        pull = self.options.alpha / 2 * (weights - self.received).square().sum()
        return super().loss(images, labels) - self.state["gradient"] @ weights + pull

    def finish(self):
        self.state["gradient"] -= self.options.alpha * (self.network.flat - self.received)


class FedDyn(FedAvg):
    class Options:
        alpha: PositiveFloat = 0.01

    local_rule = DynamicRegularizer
    drift = 0  # the paper's h, divided by -alpha

    @classmethod
    def exact_on_fast_path(cls, config):
        return config.optimizer == "sgd"  # Adam would rescale the pull weight by weight

    def combine(self, server_round, updates):
        average = Average()
        for update in updates:
            average.add(update.model, 1 if update.examples else 0)
        if not average.weight:
            return None
        mean = average.result()
        step = mean["weights"] - self.global_model()["weights"]
        step[self.structure.statistics] = 0  # running statistics are only averaged
        self.drift = self.drift + average.weight / self.fleet.num_clients * step
        return mean | {"weights": mean["weights"] + self.drift}
