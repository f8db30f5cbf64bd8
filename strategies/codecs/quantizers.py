"""Codecs that send every value with fewer bits."""

import numpy as np

from .base import Codec, Payload


class Float16(Codec):
    name, label = "float16", "float16"
    exact_on_fast_path = True
    consensus_step = 1.0

    def encode(self, values: np.ndarray, rng: np.random.Generator) -> Payload:
        largest = float(np.finfo(np.float16).max)
        return {"values": values.clip(-largest, largest).astype(np.float16)}

    def decode(self, payload: Payload, size: int) -> np.ndarray:
        return payload["values"]


class Int8(Codec):
    """Each block of values is rounded to 255 levels that span its largest magnitude."""

    name, label = "int8", "int8"
    exact_on_fast_path = True
    consensus_step = 1.0
    block = 256

    def encode(self, values: np.ndarray, rng: np.random.Generator) -> Payload:
        rows = _in_blocks(values, self.block)
        scales = (np.abs(rows).max(axis=1) / 127).astype(np.float32)
        levels = np.rint(rows / np.where(scales > 0, scales, 1)[:, None]).clip(-127, 127)
        return {"levels": levels.astype(np.int8).reshape(-1)[: len(values)], "scales": scales}

    def decode(self, payload: Payload, size: int) -> np.ndarray:
        return payload["levels"] * np.repeat(payload["scales"], self.block)[:size]


class Sign(Codec):
    """One bit per value, and each block's mean magnitude.

    From "Error Feedback Fixes SignSGD and other Gradient Compression Schemes" (Karimireddy et al.), which scales whole
    layers.
    """

    name, label = "sign", "sign"
    exact_on_fast_path = True
    consensus_step = 0.4
    block = 256

    def encode(self, values: np.ndarray, rng: np.random.Generator) -> Payload:
        sums = np.abs(_in_blocks(values, self.block)).sum(axis=1)
        counts = np.minimum(self.block, len(values) - self.block * np.arange(len(sums)))
        return {"signs": np.packbits(values > 0), "scales": (sums / counts).astype(np.float32)}

    def decode(self, payload: Payload, size: int) -> np.ndarray:
        signs = np.unpackbits(payload["signs"], count=size).astype(np.int8) * 2 - 1
        return signs * np.repeat(payload["scales"], self.block)[:size]


def _in_blocks(values: np.ndarray, block: int) -> np.ndarray:
    return np.pad(values, (0, -len(values) % block)).reshape(-1, block)
