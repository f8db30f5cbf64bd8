"""What the sums of a ridge head tell of a site: which labels are doubtful, and how far it lies from the others."""

import numpy as np
from PIL import Image

from fedflower.base.seeds import generator
from fedflower.ridge.sums import Sums, at_unit_length

_THUMBNAIL_SIDE, _PIXEL_FEATURES = 16, 512


def pixel_features(images: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Random ReLU features of a thumbnail, for where no trained model is at hand. They suit only simple pictures."""
    size = 3 * _THUMBNAIL_SIDE**2
    small = [np.asarray(Image.fromarray(images[row]).resize((_THUMBNAIL_SIDE,) * 2)) for row in rows]
    pixels = np.array(small, dtype=np.float64).reshape(len(rows), size)
    centred = at_unit_length(pixels - pixels.mean(axis=1, keepdims=True))[0]
    return np.maximum(0, centred @ generator(0, "pixel features").standard_normal((size, _PIXEL_FEATURES)))


def doubts(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's likeliest class, and one less the odds of its label against that class."""
    return logits.argmax(axis=1), -np.expm1(logits[np.arange(len(labels)), labels] - logits.max(axis=1))


def distance(own: Sums, others: Sums) -> float | None:
    """How much less a site's images resemble the others' than they resemble each other, within a class.

    It is 0 for sites that draw from one source, whatever their sizes and mixes of classes. The sums have no weights.
    """
    both = (own.mass > 1.5) & (others.mass > 1.5)
    if not both.any():
        return None
    weights = np.minimum(own.mass, others.mass)[both]

    def within(sums: Sums) -> float:
        count = sums.mass[both]
        return float((np.square(sums.targets[:, both]).sum(axis=0) - count) / (count * (count - 1)) @ weights)

    between = float((own.targets * others.targets)[:, both].sum(axis=0) / (own.mass * others.mass)[both] @ weights)
    alike = within(own) * within(others)
    return float(np.clip(1 - between / alike**0.5, 0, 1)) if alike > 0 else None
