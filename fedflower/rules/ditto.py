"""Ditto: train as usual, and also a personal model v that is pulled towards the received one and never sent.

From "Ditto: Fair and Robust Federated Learning Through Personalization" (Li, Hu, Beirami and Smith).
"""

from torch import Tensor

from fedflower.config import Config
from fedflower.rules.base import LocalRule

PERSONAL = "ditto.personal"


class Ditto(LocalRule):
    personalises = True

    @classmethod
    def exact_on_fast_path(cls, config: Config) -> bool:
        # Adam rescales the pull on each weight separately.
        return config.optimizer == "sgd" or config.ditto_lambda == 0

    @classmethod
    def stored_models(cls, config: Config) -> float:
        return 1

    def prepare(self) -> None:
        self.received = self.network.flat.clone()

    def finish(self) -> None:
        with self.network.restored_afterwards():
            self.network.flat.copy_(self.state.get(PERSONAL, self.received))
            self.trainer.fit(self._personal_gradients, self.segments, self.config.ditto_epochs, "ditto")
            self.state[PERSONAL] = self.network.flat.clone()

    def personalise(self) -> None:
        if PERSONAL in self.state:
            self.network.flat.copy_(self.state[PERSONAL])

    def _personal_gradients(self, images: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
        loss, gradients = self.gradients(images, labels)
        return loss, self.pull_towards(self.received, self.config.ditto_lambda, gradients)
