"""Data sets in memory, for tests of who gets which row. The shade of each of IMAGES is its row."""

import numpy as np

from fedflower.data import Dataset, Split

COUNT = 200  # more than are written at once
IMAGES = np.arange(COUNT, dtype=np.uint8)[:, None, None] * np.ones((8, 8), np.uint8)
LABELS = np.arange(COUNT) % 3


def dealt(inputs):
    return [inputs.dataset.train.images[own, 0, 0, 0].tolist() for own in inputs.rows]


def labelled(sizes):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    train = Split(np.zeros((len(labels), 1, 1, 3), np.uint8), labels)
    return Dataset(train, None, tuple(map(str, range(len(sizes)))), (0.5,) * 3, (0.5,) * 3, 1, "")


CIFAR_SHAPED = labelled([5000] * 10)
