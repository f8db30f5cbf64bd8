"""An aggregator of your own: halfway between each weight's two quartiles. From this folder:

fedflower run --set aggregator=midhinge:Midhinge
"""

import numpy as np

from fedflower.strategies import Aggregator


class Midhinge(Aggregator):
    def combine(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.quantile(values, [0.25, 0.75], axis=0).mean(axis=0)
