"""FedBABU: train the body under heads that stay at their shared first value; fine-tune all of it to personalise.

From "FedBABU: Towards Enhanced Representation for Federated Image Classification" (Oh, Kim and Yun).
"""

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.models.network import Network, Segment
from fedflower.rules.base import LocalRule


class FedBabu(LocalRule):
    personalises = True

    @classmethod
    def check(cls, config: Config, network: Network) -> None:
        if not any(network.tensors[s.name].requires_grad for s in network.parameters if not network.in_a_head(s)):
            raise InputError(f"local-rule = fedbabu freezes the head, and {config.model} has nothing else to train.")

    @classmethod
    def opening_notes(cls, config: Config, network: Network) -> list[str]:
        return [f"FedBABU freezes {' and '.join(network.head_names)}."]

    def trained_segments(self) -> list[Segment]:
        return [segment for segment in super().trained_segments() if not self.network.in_a_head(segment)]

    def personalise(self) -> None:
        self.segments = self.trainer.trainable()
        # At the base rate, since a schedule may have reached 0 by the last round.
        rate = self.config.learning_rate
        self.trainer.fit(self.gradients, self.segments, self.config.fedbabu_epochs, "fine-tune", rate=rate)
