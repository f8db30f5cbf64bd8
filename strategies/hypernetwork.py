"""pFedLA's hypernetwork: an embedding, three ReLU layers, and one head over all clients per model layer."""

from dataclasses import dataclass

import numpy as np

WIDTH = 100
DEPTH = 3


@dataclass
class Hypernetwork:
    """All parameters are views of `flat`."""

    flat: np.ndarray
    num_layers: int
    num_clients: int

    @staticmethod
    def size(num_layers: int, num_clients: int) -> int:
        return WIDTH + (DEPTH * WIDTH + num_layers * num_clients) * (WIDTH + 1)

    @classmethod
    def random(cls, num_layers: int, num_clients: int, rng: np.random.Generator) -> "Hypernetwork":
        network = cls(rng.uniform(-1, 1, cls.size(num_layers, num_clients)) / np.sqrt(WIDTH), num_layers, num_clients)
        network.flat[:WIDTH] = rng.standard_normal(WIDTH)
        # Positive heads, so that every client starts with a share in every layer.
        heads = network._matrices()[-1]
        heads[:, :-1], heads[:, -1] = rng.uniform(0, 1, (len(heads), WIDTH)), 0
        return network

    def shares(self, own_client: int) -> np.ndarray:
        """alpha[layer, client]: non-negative, and summing to 1 over clients. An all-zero layer uses the own model."""
        scores = self._activations()[-1].reshape(self.num_layers, self.num_clients)
        scores[~scores.any(axis=1), own_client] = 1
        return scores / scores.sum(axis=1, keepdims=True)

    def ascend(self, gradient: np.ndarray, learning_rate: float) -> None:
        """psi += learning_rate * (d alpha / d psi)^T gradient."""
        activations = self._activations()
        scores = activations[-1].reshape(gradient.shape)
        totals = scores.sum(axis=1, keepdims=True)
        totals[totals == 0] = np.inf
        upstream = ((gradient - (gradient * scores / totals).sum(axis=1, keepdims=True)) / totals).reshape(-1)
        for matrix, below, above in reversed(list(zip(self._matrices(), activations, activations[1:], strict=False))):
            local = upstream * (above > 0)
            upstream = local @ matrix[:, :-1]
            matrix += learning_rate * np.outer(local, np.append(below, 1))
        self.flat[:WIDTH] += learning_rate * upstream

    def _matrices(self) -> list[np.ndarray]:
        """Each layer's weights, with its bias as the last column."""
        rows = self.flat[WIDTH:].reshape(-1, WIDTH + 1)
        return np.split(rows, [WIDTH * depth for depth in range(1, DEPTH + 1)])

    def _activations(self) -> list[np.ndarray]:
        activations = [self.flat[:WIDTH].copy()]
        for matrix in self._matrices():
            activations.append(np.maximum(matrix[:, :-1] @ activations[-1] + matrix[:, -1], 0))
        return activations
