"""`image-fit` and Pillow's bicubic scaling as two matrix products, by which an exported model takes any photo."""

import torch
from torch import Tensor

from fedflower.data.decode import PADDING_GREY


def fitted(images: Tensor, side: int, fit: str) -> Tensor:
    """N x 3 x H x W floats in 0..1 as squares of `side` pixels."""
    centres = [torch.arange(length, dtype=torch.float32) + 0.5 for length in images.shape[2:]]
    lengths = torch.stack([each[-1] + 0.5 for each in centres])
    # The stretch of the square that the photo fills, and the stretch of the photo that it shows.
    filled = (lengths * side / lengths.max()).round().clamp(min=1) if fit == "pad" else torch.full((2,), float(side))
    shown = lengths.min().expand(2) if fit == "crop" else lengths
    rows, columns = (_scaling(centres[axis], lengths[axis], shown[axis], filled[axis], side) for axis in (0, 1))
    square = (rows @ (images @ columns.T).clamp(0, 1)).clamp(0, 1)
    return square + PADDING_GREY / 255 * (1 - rows.sum(1)[:, None] * columns.sum(1))


def _scaling(centres: Tensor, length: Tensor, shown: Tensor, filled: Tensor, side: int) -> Tensor:
    """A row of weights for each pixel of the square. Those of the padding are 0."""
    place = torch.arange(side, dtype=torch.float32) - ((side - filled) / 2).floor() + 0.5
    step = shown / filled
    distance = ((centres - ((length - shown) / 2 + place * step)[:, None]) / step.clamp(min=1)).abs()
    near, far = (1.5 * distance - 2.5) * distance * distance + 1, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    weights = torch.where(distance < 1, near, far * (distance < 2)) * ((place > 0) & (place < filled))[:, None]
    return weights / weights.sum(1, keepdim=True).clamp(min=1e-6)
