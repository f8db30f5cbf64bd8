"""The sum of the arrays in the clients' answers to one question."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedflower.base.errors import RunError
from fedflower.server.hosted_fleet import HostedFleet
from fedflower.strategies import Model


class Total:
    """The answers come in the order of the clients, on which the rounding depends."""

    def __init__(self, fleet: HostedFleet) -> None:
        self._fleet = fleet
        self.arrays: Model = {}

    def add(self, client: int, answer: Mapping[str, Any]) -> None:
        arrays, total = {name: value for name, value in answer.items() if isinstance(value, np.ndarray)}, self.arrays
        if total and {name: a.shape for name, a in arrays.items()} != {name: a.shape for name, a in total.items()}:
            raise RunError(f"The sums of {self._fleet.describe([client])} have another shape than the others'.")
        total.update({name: total.get(name, 0) + array for name, array in arrays.items()})
