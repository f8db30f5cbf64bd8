"""A codec of your own: send a random share of the values, and the seed that chose them. From this folder:

fedflower run --set compression=random_k:RandomK --set compression-options=0.5
"""

import numpy as np

from fedflower.strategies import Codec, Payload


class RandomK(Codec):
    def encode(self, values: np.ndarray, rng: np.random.Generator) -> Payload:
        seed = rng.integers(2**32, size=1, dtype=np.uint32)
        return {"seed": seed, "values": values[self.positions(seed, len(values))]}

    def decode(self, payload: Payload, size: int) -> np.ndarray:
        values = np.zeros(size)
        values[self.positions(payload["seed"], size)] = payload["values"]
        return values

    def positions(self, seed: np.ndarray, size: int) -> np.ndarray:
        return np.random.default_rng(seed).choice(size, int(float(self.options or 0.5) * size), replace=False)
