"""MOON: draw a batch's features towards the received model's, and away from the client's previous model's.

loss = cross-entropy + mu * mean(softplus((cos(z, z_previous) - cos(z, z_received)) / temperature))
"""

import torch
from torch import Tensor
from torch.nn import functional

from fedflower.config import Config
from fedflower.rules.base import LocalRule

PREVIOUS = "moon.previous"


class Moon(LocalRule):
    @classmethod
    def stored_models(cls, config: Config) -> float:
        return 1

    def prepare(self) -> None:
        self.received = self.network.flat.clone()

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        if PREVIOUS not in self.state:
            return super().loss(images, labels)
        with torch.no_grad():
            received, _ = self.network.features_and_logits(images, self.received)
            previous, _ = self.network.features_and_logits(images, self.state[PREVIOUS])
        features, logits = self.network.features_and_logits(images)
        margin = functional.cosine_similarity(features, previous) - functional.cosine_similarity(features, received)
        contrast = functional.softplus(margin / self.config.moon_temperature).mean()
        return functional.cross_entropy(logits, labels) + self.config.moon_mu * contrast

    def finish(self) -> None:
        self.state[PREVIOUS] = self.network.flat.clone()
