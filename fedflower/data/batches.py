"""Turns cached images into a model's input, a whole batch at a time.

Everything works on lines of interleaved pixels (N x H x 3W): that is channels-last memory already, and its long
contiguous axis vectorises where an axis of three channels would not.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_CROP_AREA = (0.05, 1.0)
_CROP_RATIO = (3 / 4, 4 / 3)
_CROP_ATTEMPTS = 10


def to_tensor(images: np.ndarray, device: torch.device | str) -> Tensor:
    """N x H x W x 3 pixels as a uint8 tensor of N x 3 x H x W, in channels-last memory."""
    return _on(device, np.require(images, np.uint8, ["C", "W", "E"])).permute(0, 3, 1, 2)


def _on(device: torch.device | str, array: np.ndarray) -> Tensor:
    """A blocking copy would make the host wait for the GPU at every step."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class Preprocessor:
    """Normalises, augments and resizes. Random draws happen on the host, so every device sees the same ones."""

    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        input_size: int,
        augment: str,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if augment not in ("none", "crop-flip", "resized-crop"):
            raise ValueError(f"Unknown augmentation {augment!r}.")
        self.input_size, self.augment, self.dtype = input_size, augment, dtype
        self._working_type = torch.promote_types(dtype, torch.float32)
        self._scale, self._shift = 1 / (255 * np.array(std)), -np.array(mean) / np.array(std)
        self._line_constants: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def train(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        lines = self._normalise(images)
        if self.augment == "crop-flip" and len(lines):
            lines = _crop_flip(lines, rng)
        elif self.augment == "resized-crop" and len(lines):
            lines = _resized_crop(lines, self.input_size, rng)
        return self._finish(lines)

    def test(self, images: Tensor) -> Tensor:
        return self._finish(self._normalise(images))

    def _normalise(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        key = width, images.device
        if key not in self._line_constants:
            constants = np.tile([self._scale, self._shift], width)
            scale, shift = torch.tensor(constants, dtype=self._working_type, device=images.device)
            self._line_constants[key] = scale, shift
        scale, shift = self._line_constants[key]
        lines = images.permute(0, 2, 3, 1).reshape(count, height, 3 * width)
        return lines.to(self._working_type, copy=True).mul_(scale).add_(shift)

    def _finish(self, lines: Tensor) -> Tensor:
        count, side, _ = lines.shape
        images = lines.view(count, side, side, 3).permute(0, 3, 1, 2)
        if side != self.input_size:
            size = (self.input_size, self.input_size)
            images = functional.interpolate(images, size, mode="bilinear", antialias=side > self.input_size)
            images = images.contiguous(memory_format=torch.channels_last)
        return images.to(self.dtype)


def _crop_flip(lines: Tensor, rng: np.random.Generator) -> Tensor:
    """Flip half of the images. Independently, pad half with zeros by an eighth of the side, and crop at random."""
    count, side, _ = lines.shape
    pad = max(1, side // 8)
    flipped, cropped = rng.random((2, count, 1)) < 0.5
    down, right = rng.integers(-pad, pad + 1, (2, count, 1)) * cropped
    steps = np.arange(side)
    # One line and one pixel of zeros stand for all of the padding: every index outside the image points there.
    rows, columns = steps + down, np.where(flipped, steps[::-1], steps) + right
    rows[(rows < 0) | (rows > side)] = side
    columns[(columns < 0) | (columns > side)] = side
    row_index = _on(lines.device, (rows + (side + 1) * np.arange(count)[:, None]).ravel())
    value_index = _on(lines.device, (3 * columns[:, :, None] + np.arange(3)).reshape(count, 1, -1))
    padded = functional.pad(lines, (0, 3, 0, 1)).view(count * (side + 1), -1)
    return padded.index_select(0, row_index).view(count, side, -1).gather(2, value_index.expand(-1, side, -1))


def _resized_crop(lines: Tensor, size: int, rng: np.random.Generator) -> Tensor:
    """Bilinear resizing is linear in each axis, so every image's own crop is two batched matrix products."""
    count, side, _ = lines.shape
    top, left, height, width = _on(lines.device, crop_boxes(count, side, rng)).to(lines.dtype)[:, :, None, None]
    columns = lines.view(count, side, side, 3).transpose(1, 2).reshape(count, side, 3 * side)
    columns = _resampling_matrices(left, width, side, size) @ columns
    lines = columns.view(count, size, side, 3).transpose(1, 2).reshape(count, side, 3 * size)
    return _resampling_matrices(top, height, side, size) @ lines


def crop_boxes(count: int, side: int, rng: np.random.Generator) -> np.ndarray:
    """Top, left, height and width (4 x count), distributed as in torchvision's RandomResizedCrop."""
    area = side**2 * rng.uniform(*_CROP_AREA, (count, _CROP_ATTEMPTS))
    ratio = np.exp(rng.uniform(np.log(_CROP_RATIO[0]), np.log(_CROP_RATIO[1]), (count, _CROP_ATTEMPTS)))
    shapes = np.rint(np.sqrt([area / ratio, area * ratio])).astype(np.int64)
    fits = (shapes.min(axis=0) > 0) & (shapes.max(axis=0) <= side)
    shape = np.where(fits.any(axis=1), shapes[:, np.arange(count), fits.argmax(axis=1)], side)
    return np.concatenate([rng.integers(0, side - shape + 1), shape])


def _resampling_matrices(start: Tensor, length: Tensor, side: int, size: int) -> Tensor:
    """N x size x side weights of a triangle filter inside the crop, widened against aliasing where it shrinks."""
    step = length / size
    pixels = torch.arange(side, dtype=start.dtype, device=start.device) + 0.5
    centres = start + step * (torch.arange(size, dtype=start.dtype, device=start.device)[:, None] + 0.5)
    weights = (1 - (pixels - centres).abs() / step.clamp(min=1)).clamp(min=0)
    weights = weights * ((pixels > start) & (pixels < start + length))
    return weights / weights.sum(dim=2, keepdim=True)
