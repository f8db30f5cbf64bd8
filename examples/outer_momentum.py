"""A gossip method of your own: each client carries on a little further in the direction that its mix has moved.

From this folder:

fedflower run --set strategy=outer_momentum:OuterMomentum --set strategy-options=0.3
"""

from fedflower.strategies import Gossip, Model, Turn


class MomentumTurn(Turn):
    stored_models = 1

    def start(self) -> Model:
        mixed = self.received["weights"]
        push = float(self.options or 0.3) * (mixed - self.state.get("mixed", mixed))
        push[self.structure.statistics] = 0  # a running variance must stay positive
        self.state["mixed"] = mixed
        return {**self.received, "weights": mixed + push}


class OuterMomentum(Gossip):
    client_turn = MomentumTurn
    exact_on_fast_path = True  # every step is linear in the weights
