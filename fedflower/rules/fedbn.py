"""FedBN: BatchNorm's scales, shifts and statistics never leave the client.

From "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization" (Li et al.).
"""

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.models.network import Network
from fedflower.rules.base import LocalRule


class FedBn(LocalRule):
    personalises = True

    @classmethod
    def check(cls, config: Config, network: Network) -> None:
        if not network.batchnorm_modules():
            raise InputError(
                f"local-rule = fedbn needs BatchNorm layers, and {config.model} has none. Try model = resnet50."
            )

    def private_tensors(self) -> list[str]:
        return self._in_batchnorm([*self.network.tensors, *self.network.counters])
