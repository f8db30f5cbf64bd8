"""A round's stored models on the device that trains, so that a cohort's gossip is one matrix product."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedflower.models.matmul import weighted_rows
from fedflower.strategies import Layout, Model, Models


class ResidentModels:
    """Has a row for every client, and reads each at most once in a round. For models that are one vector of floats."""

    def __init__(self, clients: int, like: Tensor) -> None:
        self._rows = like.new_zeros(clients, len(like))
        self._staging = torch.empty(len(like), dtype=like.dtype, pin_memory=like.is_cuda)
        self._generation = ""
        self._loaded: set[int] = set()

    @staticmethod
    def serves(layout: Layout) -> bool:
        return [name for name, _, _ in layout.entries] == ["weights"]

    def weighted_sums(self, neighbourhoods: Sequence[Models]) -> list[Model]:
        weights = np.zeros((len(neighbourhoods), len(self._rows)))
        for row, models in zip(weights, neighbourhoods, strict=True):
            self._load(models)
            np.add.at(row, models.clients, models.weights)
        mixed = weighted_rows(torch.from_numpy(weights), self._rows)
        return [{"weights": row} for row in mixed.cpu().numpy()]

    def _load(self, models: Models) -> None:
        if models.generation != self._generation:
            self._generation, self._loaded = models.generation, set()
        with models.open_reader() as read:
            for client in set(models.clients.tolist()) - self._loaded:
                read(client, "weights", 0, self._staging.numpy())
                self._rows[client].copy_(self._staging)
                self._loaded.add(client)
