"""Top-k: send the largest values with their positions. From "Sparsified SGD with Memory" (Stich, Cordonnier, Jaggi)."""

import math
from typing import Any, Self

import numpy as np

from .base import Codec, Payload


class TopK(Codec):
    name, label = "top-k", "top-k"
    exact_on_fast_path = True

    def __init__(self, share: float = 0.01) -> None:
        self.share = share
        self.consensus_step = math.sqrt(share)

    @classmethod
    def from_config(cls, config: Any) -> Self:
        return cls(config.top_k_share)

    def encode(self, values: np.ndarray, rng: np.random.Generator) -> Payload:
        count, sizes = max(1, round(self.share * len(values))), np.abs(values)
        least = np.partition(sizes, -count)[-count]
        # Among equals the first ones win, which `argpartition` leaves to the processor.
        larger = np.flatnonzero(sizes > least)
        positions = np.sort(np.append(larger, np.flatnonzero(sizes == least)[: count - len(larger)]))
        return {"positions": positions.astype(np.min_scalar_type(len(values) - 1)), "values": values[positions]}

    def decode(self, payload: Payload, size: int) -> np.ndarray:
        values = np.zeros(size, payload["values"].dtype)
        values[payload["positions"]] = payload["values"]
        return values
