"""A local rule of your own. From this folder:

fedflower run --set local-rule=label_smoothing:LabelSmoothing --set rule-options=0.2
"""

from torch import Tensor
from torch.nn import functional

from fedflower.rules import LocalRule


class LabelSmoothing(LocalRule):
    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        smoothing = float(self.config.rule_options or 0.1)
        return functional.cross_entropy(self.network(images), labels, label_smoothing=smoothing)
