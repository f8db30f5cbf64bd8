"""The mean of a round's models, and how far they lie from it."""

import numpy as np

from .arrays import Average, Model, blocks, is_float, squared_distance, without_parts
from .store.model_file import has_its_own_file

_MOST_WAITING = 16


class Consensus(Average):
    """Takes stored models several at a time, block by block, which keeps the sums in the cache and changes no bit."""

    def __init__(self) -> None:
        super().__init__()
        # Distances to the first model give those to the mean in one pass, with no loss of precision.
        self._origin: Model = {}
        self._spread = 0.0
        self._waiting: list[Model] = []

    def include(self, model: Model) -> None:
        self._origin = self._origin or {name: array.copy() for name, array in without_parts(model).items()}
        # A mapped model takes no memory while it waits, and nobody can change it.
        if self.weight and all(is_float(array) and has_its_own_file(array) for array in model.values()):
            self._waiting.append(dict(model))
            if len(self._waiting) == _MOST_WAITING:
                self._catch_up()
        else:
            self._catch_up()
            self.add(model)
            self._spread += squared_distance(self._origin, model)

    def mean_and_distance(self) -> tuple[Model, float]:
        """The distance is the mean of the squared ones."""
        self._catch_up()
        mean = self.result()
        return mean, max(0.0, self._spread / self.weight - squared_distance(self._origin, mean))

    def _catch_up(self) -> None:
        waiting, self._waiting = self._waiting, []
        distances = [0.0] * len(waiting)
        for name, sums in self._sums.items() if waiting else ():
            origin = self._origin.get(name)
            arrays = [sums, sums if origin is None else origin, *(model[name] for model in waiting)]
            for total, start, *each in blocks(*arrays):
                for index, block in enumerate(each):
                    if origin is not None:
                        difference = start - block
                        distances[index] += float(np.einsum("i,i", difference, difference))
                    total += block
        for distance in distances:
            self._spread += distance
        self.weight += len(waiting)
