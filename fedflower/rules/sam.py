"""SAM: step with the gradient at w + radius * g/|g|, on the same batch.

From "Sharpness-Aware Minimization for Efficiently Improving Generalization" (Foret et al.). Under gossip it is DFedSAM,
from "Improving the Model Consistency of Decentralized Federated Learning" (Shi et al.).
"""

from torch import Tensor

from fedflower.rules.base import LocalRule
from fedflower.training.cohort import CohortBatch, CohortTrainer
from fedflower.training.cohort_optimizer import row_norms
from fedflower.training.optimizer import global_norm


class Sam(LocalRule):
    def gradients(self, images: Tensor, labels: Tensor) -> tuple[Tensor, list[Tensor]]:
        loss, gradients = super().gradients(images, labels)
        # Restoring a copy is exact, and keeps the second pass out of BatchNorm's running statistics.
        with self.network.restored_afterwards():
            scale = self.config.sam_radius / (global_norm(gradients) + 1e-12)
            for segment, gradient in zip(self.segments, gradients, strict=True):
                self.network.flat[segment.span] += gradient * scale
            _, gradients = super().gradients(images, labels)
        return loss, gradients

    @staticmethod
    def cohort_gradients(cohort: CohortTrainer, batch: CohortBatch) -> tuple[Tensor, Tensor]:
        losses, gradients = cohort.gradients(batch)
        scales = cohort.config.sam_radius / (row_norms(gradients) + 1e-12)
        return losses, cohort.gradients(batch, gradients.mul_(scales).add_(cohort.weights[: len(losses)]))[1]
