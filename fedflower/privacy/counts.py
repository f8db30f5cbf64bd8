"""A client's number of images, with noise. A private turn follows it, and never the exact one.

Its cost is a pure epsilon, which is added to that of the training. Rényi costs could not be added here, since the
count decides which training follows, and so at which order that is best stated.
"""

import math

from fedflower.base.seeds import secret_generator
from fedflower.config import Config

_SHARE_OF_THE_BUDGET = 0.05


def count_epsilon(config: Config) -> float:
    """What a new run pays for each client's count."""
    return _SHARE_OF_THE_BUDGET * config.dp_epsilon if config.dp_level == "image" else 0.0


def noised_count(images: int, epsilon: float) -> int:
    """The count with discrete Laplace noise. It is at least the noise's scale, or a step could blow up."""
    up, down = secret_generator().geometric(-math.expm1(-epsilon), 2).tolist()
    return max(images + up - down, math.ceil(1 / epsilon))
