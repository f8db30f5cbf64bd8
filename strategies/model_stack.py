"""Several clients' models, read only as they are needed."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import numpy as np

from .arrays import Layout, Model
from .mixing import BlockReader, SumCache, mix

_BLOCK_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class Models:
    """What an aggregator gets: a round's replies at the server, or a gossip client's own and its neighbours' models.

    `models[k]` reads the model of `clients[k]`, whose weight is `weights[k]`. Hundreds of models may not fit in memory
    together, so go through `blocks()`, or take one at a time.
    """

    clients: np.ndarray
    weights: np.ndarray
    layout: Layout
    open_reader: Callable[[], AbstractContextManager[BlockReader]] = field(repr=False)
    read_reference: Callable[[], Model] = field(repr=False)
    generation: str = ""
    cache: SumCache | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.clients)

    def __getitem__(self, index: int) -> Model:
        client = int(self.clients[index])
        model = {name: np.empty(shape, dtype) for name, dtype, shape in self.layout.entries}
        with self.open_reader() as read:
            for name, array in model.items():
                read(client, name, 0, array.reshape(-1))
        return model

    def __iter__(self) -> Iterator[Model]:
        return (self[index] for index in range(len(self)))

    @property
    def reference(self) -> Model:
        """The model of whoever aggregates: the server's from before the round, or the gossip client's own."""
        return self.read_reference()

    def blocks(self, names: Sequence[str] | None = None) -> Iterator[tuple[str, slice, np.ndarray]]:
        """An array's name, a slice of its flattened values, and those values with a row per model."""
        width = max(256, _BLOCK_VALUES // len(self))
        with self.open_reader() as read:
            for name, dtype, shape in self.layout.entries:
                for start in range(0, math.prod(shape) if names is None or name in names else 0, width):
                    values = np.empty((len(self), min(width, math.prod(shape) - start)), dtype)
                    for client, row in zip(self.clients.tolist(), values, strict=True):
                        read(client, name, start, row)
                    yield name, slice(start, start + values.shape[1]), values

    def weighted_sum(self, weights: np.ndarray | None = None) -> Model:
        """The sum under their own weights, or others. Integer arrays are counters, and take their maximum."""
        weights = self.weights if weights is None else np.asarray(weights, dtype=np.float64)
        with self.open_reader() as read:
            return mix(self.clients, weights, self.layout, read, self.generation, self.cache)

    def merged(self) -> "Models":
        """The stack with each client once. A gossip client stands in its own row again for missing neighbours."""
        clients, places = np.unique(self.clients, return_inverse=True)
        return replace(self, clients=clients, weights=np.bincount(places, self.weights))
