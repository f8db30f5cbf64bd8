"""FedNova, from "Tackling the Objective Inconsistency Problem in Heterogeneous Federated Optimization" (Wang et al.).

Each update is divided by the length of its training, so that a large site does not count twice. From this folder:

fedflower run --set strategy=fed_nova:FedNova
"""

from fedflower import InputError
from fedflower.strategies import Average, FedAvg, Turn


class TellsItsLength(Turn):
    def finish(self, trained, rate_sum):
        self.metrics["rate_sum"] = rate_sum
        return trained


class FedNova(FedAvg):
    client_turn = TellsItsLength
    exact_on_fast_path = True  # every step is linear in the weights

    @classmethod
    def check(cls, config):
        if config.optimizer != "sgd" or config.momentum:
            raise InputError("This FedNova is for plain SGD. Set optimizer = sgd and momentum = 0.")

    def combine(self, server_round, updates):
        before, models, directions, lengths = self.global_model()["weights"], Average(), Average(), 0.0
        for update in updates:
            if length := update.metrics["rate_sum"]:
                models.add(update.model, update.examples)
                directions.add({"weights": (update.model["weights"] - before) / length}, update.examples)
                lengths += update.examples * length
        if not models.weight:
            return None
        mean, statistics = models.result(), self.structure.statistics
        weights = before + lengths / models.weight * directions.result()["weights"]
        weights[statistics] = mean["weights"][statistics]  # running statistics are only averaged
        return self.next_model(mean | {"weights": weights})
