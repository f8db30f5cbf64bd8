"""95% intervals for scores on test images. Images of unequal weight count by Kish's effective number."""

import math
from collections.abc import Iterable

from scipy.stats import norm

_Z = float(norm.ppf(0.975))


def effective_images(per_class: Iterable[int], is_balanced: bool) -> float:
    counts = list(per_class)
    return len(counts) ** 2 / sum(1 / count for count in counts) if is_balanced else sum(counts)


def score_interval(score: float, images: float) -> tuple[float, float]:
    """Wilson's interval."""
    pull = _Z**2 / images
    centre, half = score + pull / 2, _Z * math.sqrt(score * (1 - score) / images + pull / images / 4)
    return max(0.0, (centre - half) / (1 + pull)), min(1.0, (centre + half) / (1 + pull))


def gain_interval(gain: float, disagreement: float, images: float, by_seeds: float = 0.0) -> tuple[float, float]:
    """Bonett and Price's interval for two models on the same images, which adds one image in favour of each.

    `disagreement` is the share that only one of them gets right, and `by_seeds` the variance that training adds.
    """
    centre, differing = gain * images / (images + 2), (disagreement * images + 2) / (images + 2)
    half = _Z * math.sqrt((differing - centre**2) / (images + 2) + by_seeds)
    return max(-1.0, centre - half), min(1.0, centre + half)
