"""IFCA, from "An Efficient Framework for Clustered Federated Learning" (Ghosh, Chung, Yin and Ramchandran).

The server keeps a model for each cluster. A client trains the one with the lowest loss on its images. Read the
personalised score: the stored model is that of the round's largest cluster. From this folder:

fedflower run --set strategy=ifca:Ifca --set strategy-options.clusters=3
"""

from pydantic import PositiveInt

from fedflower.strategies import Average, FedAvg, Turn, part_of, with_part, without_parts


def clusters_in(model, count):
    return [without_parts(model), *(part_of(model, f"cluster-{index}") for index in range(1, count))]


class PicksACluster(Turn):
    sends_parts = False  # only the trained model goes back

    def start(self):
        clusters = clusters_in(self.received, self.options.clusters)
        self.metrics["cluster"] = chosen = min(range(len(clusters)), key=lambda index: self.loss_of(clusters[index]))
        return self.received | clusters[chosen]


class Ifca(FedAvg):
    class Options:
        clusters: PositiveInt = 2

    label, client_turn, personalises = "IFCA", PicksACluster, True

    def further_parts(self, model):
        shape = self.options.clusters - 1, len(model["weights"])
        starts = model["weights"] * self.generator("clusters").uniform(0.5, 1.5, shape).astype(model["weights"].dtype)
        return {f"cluster-{index}": model | {"weights": weights} for index, weights in enumerate(starts, 1)}

    def combine(self, server_round, updates):
        before = clusters_in(self.global_model(), self.options.clusters)
        averages = [Average() for _ in before]
        for update in updates:
            averages[int(update.metrics["cluster"])].add(update.model, self.reply_weight(update))
        largest_first = sorted(zip(averages, before, strict=True), key=lambda pair: -pair[0].weight)
        model, *others = (average.result() if average.weight else kept for average, kept in largest_first)
        for index, other in enumerate(others, 1):
            model = with_part(model, f"cluster-{index}", other)
        return model
