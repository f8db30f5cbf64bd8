"""MOON: draw a batch's features towards the received model's, and away from the client's previous model's.

loss = cross-entropy + mu * mean(softplus((cos(z, z_previous) - cos(z, z_received)) / temperature))

From "Model-Contrastive Federated Learning" (Li, He and Song).
"""

import torch
from torch import Tensor
from torch.nn import functional

from fedflower.config import Config
from fedflower.rules.base import LocalRule
from fedflower.training.trainer import Trainer

PREVIOUS = "moon.previous"


class Moon(LocalRule):
    @classmethod
    def stored_models(cls, config: Config) -> float:
        return 1

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._term_sums, self._images = self.network.flat.new_zeros(2), 0

    def prepare(self) -> None:
        self.received = self.network.flat.clone()

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        if PREVIOUS not in self.state:
            loss = super().loss(images, labels)
            return self._logged(loss, torch.zeros_like(loss), len(labels))
        with torch.no_grad():
            received, _ = self.network.features_and_logits(images, self.received)
            previous, _ = self.network.features_and_logits(images, self.state[PREVIOUS])
        features, logits = self.network.features_and_logits(images)
        margin = functional.cosine_similarity(features, previous) - functional.cosine_similarity(features, received)
        contrast = functional.softplus(margin / self.config.moon_temperature).mean()
        return self._logged(self.trainer.cross_entropy(logits, labels), contrast, len(labels))

    def finish(self) -> None:
        self.state[PREVIOUS] = self.network.flat.clone()

    def logged_metrics(self) -> dict[str, float]:
        cross_entropy, contrast = (self._term_sums / max(1, self._images)).tolist()
        return {"moon_cross_entropy": cross_entropy, "moon_contrastive_loss": contrast}

    def _logged(self, cross_entropy: Tensor, contrast: Tensor, images: int) -> Tensor:
        self._term_sums.add_(torch.stack([cross_entropy, contrast]).detach(), alpha=images)
        self._images += images
        return cross_entropy + self.config.moon_mu * contrast
