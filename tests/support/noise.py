"""Pictures of noise, which tell nothing of their label. The first two bytes of each hold its number."""

import numpy as np
from PIL import Image


def noise(number, like=None, shape=(8, 8)):
    """With `like`, it differs only a little from the other pictures of that group."""
    pixels = np.random.default_rng(number).integers(0, 256, (*shape, 3))
    if like is not None:
        pixels = np.random.default_rng([1, like]).integers(0, 240, (*shape, 3)) + pixels // 16
    pixels[0, 0, :2] = divmod(number, 256)
    return pixels.astype(np.uint8)


def save_noise(file, number, like=None, shape=(8, 8), **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(number, like, shape)).save(file, **options)


def numbers(split, rows=slice(None)):
    return [256 * int(high) + int(low) for high, low in split.images[rows, 0, 0, :2]]
