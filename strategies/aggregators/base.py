"""How several models become one. The same class serves FedAvg's server and a gossip client."""

import uuid
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from fedflower.base.errors import InputError

from ..arrays import Average, Layout, Model, is_float
from ..model_stack import Models
from ..part import Configurable
from ..store import ModelFile, Store

LEAST_TO_OUTVOTE = 3

Weighted = tuple[int, Model, float]
"""A client, its model and its weight."""


class Aggregator(Configurable):
    """Override `combine` for a rule that treats each position by itself, or `aggregate` for one that needs more."""

    least_replies = 1
    """With fewer at the server, a round leaves the model as it was."""

    @classmethod
    def check_count(cls, config: Any, models: int, cause: str) -> None:
        """Refuse a new run in which it would get only so many models. `cause` says why, and what would give more."""

    def combine(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """One row from `values`, which has a row per model. The `weights` of the models sum to 1."""
        return weights @ values

    def aggregate(self, models: Models) -> Model:
        result = {name: np.empty(shape, dtype) for name, dtype, shape in models.layout.entries}
        for name, span, values in models.blocks():
            combined = self.combine(values, models.weights) if is_float(values) else values.max(axis=0)
            if np.shape(combined) != values.shape[1:]:
                raise ValueError(f"{self.label}.combine must return shape {values.shape[1:]}, not {np.shape(combined)}")
            result[name].reshape(-1)[span] = combined
        return result

    def of_neighbours(self, models: Models) -> Model:
        return models.layout.conform(self.aggregate(models.merged()))

    def of_replies(self, replies: Iterable[Weighted], layout: Layout, store: Store) -> Model | None:
        """The aggregate, or None without enough replies. They wait in a file, so memory does not grow with them."""
        file, weights = ModelFile(store.folder / f"spool-{uuid.uuid4().hex}.bin", layout), {}
        try:
            for client, model, weight in replies:
                if weight:
                    file.write(client, model)
                    weights[client] = weight
            if len(weights) < self.least_replies:
                return None
            shares = np.array(list(weights.values())) / sum(weights.values())
            models = Models(np.array(list(weights)), shares, layout, file.block_reader, store.read)
            return layout.conform(self.aggregate(models))
        finally:
            file.path.unlink(missing_ok=True)


class Mean(Aggregator):
    """The weighted mean. Alone among the aggregators it needs each model only once, so nothing waits in a file."""

    name = "mean"
    exact_on_fast_path = True

    def of_neighbours(self, models: Models) -> Model:
        return models.weighted_sum() if self.name == Mean.name else super().of_neighbours(models)

    def of_replies(self, replies: Iterable[Weighted], layout: Layout, store: Store) -> Model | None:
        if self.name != Mean.name:
            return super().of_replies(replies, layout, store)
        average = Average()
        for _, model, weight in replies:
            average.add(model, weight)
        return average.result() if average.weight else None


class RobustAggregator(Aggregator):
    """It outvotes a bad model, which takes two good ones."""

    @classmethod
    def from_config(cls, config: Any) -> Self:
        return cls().in_run_of(config)

    def in_run_of(self, config: Any) -> Self:
        """Dropouts must not make it the mean, unless the run began under that rule."""
        self.least_replies = 1 if config.keeps_first_rules else LEAST_TO_OUTVOTE
        return self

    @classmethod
    def check_count(cls, config: Any, models: int, cause: str) -> None:
        if models < LEAST_TO_OUTVOTE:
            raise InputError(
                f"aggregator = {config.aggregator} needs three models to outvote a bad one, and {cause}, or set "
                "aggregator = mean."
            )


class UnweightedAggregator(RobustAggregator):
    """Every model counts once, so that no client can claim a larger say."""

    @classmethod
    def check(cls, config: Any) -> None:
        if config.weighting != "uniform" and "weighting" not in config.unread_keys():
            raise InputError(f"aggregator = {config.aggregator} counts every model once. Set weighting = uniform.")


def faulty_count(share: float, models: int) -> int:
    """Rounded down, but at least 1 among three or more: on a ring, 0 would give no protection at all."""
    return min(max(int(share * models + 1e-9), share > 0), (models - 1) // 2)
