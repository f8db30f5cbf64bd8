"""FedProx: add mu/2 * |w - received|^2 to the loss.

From "Federated Optimization in Heterogeneous Networks" (Li et al.).
"""

from torch import Tensor

from fedflower.config import Config
from fedflower.rules.base import LocalRule
from fedflower.training.cohort import CohortBatch, CohortTrainer


class FedProx(LocalRule):
    private = True

    @classmethod
    def exact_on_fast_path(cls, config: Config) -> bool:
        # Adam rescales the pull on each weight separately.
        return config.optimizer == "sgd" or config.fedprox_mu == 0

    def prepare(self) -> None:
        self.received = self.network.flat.clone()

    def gradients(self, images: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
        loss, gradients = super().gradients(images, labels)
        return loss, self.pull_towards(self.received, self.config.fedprox_mu, gradients)

    @staticmethod
    def cohort_gradients(cohort: CohortTrainer, batch: CohortBatch) -> tuple[Tensor, Tensor]:
        losses, gradients = cohort.gradients(batch)
        active = len(losses)
        return losses, gradients.add_(
            cohort.weights[:active] - cohort.received[:active], alpha=cohort.config.fedprox_mu
        )
