"""Some rows of a split, as batches on the device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedflower.data import Split
from fedflower.data.batches import Preprocessor, to_tensor

Batch = tuple[Tensor, Tensor]

_RESIDENT_BYTES = 256 * 2**20
_PIXELS_AT_ONCE = 128 * 32 * 32
_PIXELS_ON_A_GPU, _MOST_ON_A_GPU = 64 * 224**2, 1024


def scoring_batch_size(input_size: int, on_a_gpu: bool) -> int:
    """A CPU is fastest on what fits its cache, and a GPU needs enough to fill it."""
    if not on_a_gpu:
        return max(8, _PIXELS_AT_ONCE // input_size**2)
    return max(8, min(_MOST_ON_A_GPU, _PIXELS_ON_A_GPU // input_size**2))


class ClientData:
    def __init__(
        self, split: Split, rows: np.ndarray, preprocess: Preprocessor, input_size: int, device: torch.device
    ) -> None:
        self.split, self.rows, self.preprocess, self.device = split, rows, preprocess, device
        self.labels = torch.from_numpy(np.array(split.labels[rows])).to(device, non_blocking=True)
        self._at_once = max(1, _PIXELS_AT_ONCE // input_size**2)
        self._scored_at_once = scoring_batch_size(input_size, device.type != "cpu")
        fits = len(rows) * np.prod(split.images.shape[1:]) <= _RESIDENT_BYTES
        self._resident = to_tensor(split.images[rows], device) if fits else None

    def __len__(self) -> int:
        return len(self.rows)

    def load(self, threads: int = 1) -> object:
        """Do what takes long, before several threads read batches."""
        return None

    def epoch(self, batch_size: int, rng: np.random.Generator, among: np.ndarray | None = None) -> Iterator[Batch]:
        """One shuffled, augmented pass, over all images or the positions in `among`. The last batch may be short."""
        order = rng.permutation(len(self) if among is None else among)
        # Augmenting several small batches in one go saves calls.
        stride = batch_size * max(1, self._at_once // batch_size)
        for start in range(0, len(order), stride):
            images, labels = self._take(order[start : start + stride])
            images = self.preprocess.train(images, rng)
            yield from zip(images.split(batch_size), labels.split(batch_size), strict=True)

    def in_order(self, batch_size: int = 0, part: int = 0, parts: int = 1) -> Iterator[Batch]:
        """The images without augmentation. The batches are dealt in turn to `parts` readers."""
        batch_size = batch_size or self._scored_at_once
        for start in range(part * batch_size, len(self), parts * batch_size):
            images, labels = self._take(np.arange(start, min(start + batch_size, len(self))))
            yield self.preprocess.test(images), labels

    def _take(self, positions: np.ndarray) -> Batch:
        index = torch.from_numpy(positions).to(self.device, non_blocking=True)
        if self._resident is None:
            return to_tensor(self.split.images[self.rows[positions]], self.device), self.labels[index]
        return self._resident.permute(0, 2, 3, 1).index_select(0, index).permute(0, 3, 1, 2), self.labels[index]
