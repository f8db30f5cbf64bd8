"""FedALA: start the top layers from a learned, element-wise blend of the client's own model v and the received w.

h = v + W * (w - v)        W = clip(W - eta * grad_h(loss) * (w - v), 0, 1)

From "FedALA: Adaptive Local Aggregation for Personalized Federated Learning" (Zhang et al.).
"""

import math
import statistics

import torch
from torch import Tensor

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.models.network import Network, Segment
from fedflower.rules.base import LocalRule
from fedflower.training.trainer import set_training_mode

OWN, BLEND = "fedala.own", "fedala.blend"
_LOSS_WINDOW = 10


def _units(config: Config, network: Network) -> list[list[Segment]]:
    # Dormant weights get no gradient, so their W would stay 1: they come from the received model as they are.
    layers = [
        [s for s in layer if network.tensors[s.name].requires_grad and not network.is_dormant(s)]
        for layer in network.layers()
    ]
    if config.fedala_unit == "tensor":
        return [[segment] for layer in layers for segment in layer]
    return [layer for layer in layers if layer]


class FedAla(LocalRule):
    personalises = True

    @classmethod
    def check(cls, config: Config, network: Network) -> None:
        if config.fedala_layers > (count := len(_units(config, network))):
            raise InputError(
                f"fedala-layers = {config.fedala_layers}, but {config.model} has {count} {config.fedala_unit}s "
                f"with weights. Choose from 1 to {count}."
            )

    @classmethod
    def opening_notes(cls, config: Config, network: Network) -> list[str]:
        top = [segment for unit in _units(config, network)[-config.fedala_layers :] for segment in unit]
        weights = sum(segment.shape.numel() for segment in top)
        return [f"FedALA adapts {weights:,} weights: {', '.join(segment.name for segment in top)}."]

    def prepare(self) -> None:
        units = _units(self.config, self.network)[-self.config.fedala_layers :]
        self.top = [segment for unit in units for segment in unit]
        if OWN in self.state:
            self._adapt()

    def finish(self) -> None:
        self.state[OWN] = self._read_top()

    def personalise(self) -> None:
        self.prepare()

    def _adapt(self) -> None:
        config, network = self.config, self.network
        own = self.state[OWN]
        gap = self._read_top() - own
        epochs = 1 if BLEND in self.state else config.fedala_max_epochs
        blend = self.state.get(BLEND, torch.ones_like(own))
        rng, size = self.trainer.generator("fedala"), len(self.trainer.data)
        among = rng.permutation(size)[: math.ceil(config.fedala_share * size)]

        set_training_mode(config, network)
        epoch_losses: list[float] = []
        with network.restored_afterwards():  # these passes change running statistics
            while len(epoch_losses) < epochs and not self._settled(epoch_losses):
                losses = []
                for images, labels in self.trainer.batches(rng, among):
                    self._write_top(own + blend * gap)
                    loss = self.loss(images, labels)
                    step = config.fedala_eta * torch.cat(self.trainer.differentiate(loss, self.top)) * gap
                    blend = (blend - step.nan_to_num(0)).clamp(0, 1)
                    losses.append(loss.detach())
                epoch_losses.append(sum(torch.stack(losses).tolist()) / len(losses) if losses else math.nan)
        self.state[BLEND] = blend
        self._write_top(own + blend * gap)

    def _settled(self, losses: list[float]) -> bool:
        if losses and not math.isfinite(losses[-1]):
            return True
        return len(losses) > _LOSS_WINDOW and statistics.pstdev(losses[-_LOSS_WINDOW:]) < self.config.fedala_threshold

    def _read_top(self) -> Tensor:
        return torch.cat([self.network.flat[segment.span] for segment in self.top])

    def _write_top(self, values: Tensor) -> None:
        for segment, part in zip(self.top, values.split([s.shape.numel() for s in self.top]), strict=True):
            self.network.flat[segment.span] = part
