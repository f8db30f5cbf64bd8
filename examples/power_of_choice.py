"""Power-of-Choice, from "Client Selection in Federated Learning" (Cho, Wang and Joshi).

Some candidates tell their loss, and those with the highest train. They are drawn uniformly, which is the paper's draw
where the clients are equally large. From this folder:

fedflower run --set strategy=power_of_choice:PowerOfChoice --set strategy-options.candidates=30
"""

from pydantic import NonNegativeInt

from fedflower.strategies import FedAvg


class PowerOfChoice(FedAvg):
    class Options:
        candidates: NonNegativeInt = 0  # 0 is twice the number that train

    exact_on_fast_path = True

    def select(self, server_round):
        count = min(self.options.candidates or 2 * self.sample_size, self.fleet.num_clients)
        candidates = self.generator("candidates", server_round).choice(self.fleet.num_clients, count, replace=False)
        answers = self.ask(sorted(candidates), "loss")
        worst_first = sorted(answers, key=lambda client: -answers[client]["loss"])
        return sorted(worst_first[: self.sample_size])
