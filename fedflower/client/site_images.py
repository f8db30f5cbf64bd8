"""A client's images in a survey, and their features."""

from functools import cached_property

import numpy as np

from fedflower.audit.labels import pixel_features
from fedflower.base.errors import InputError
from fedflower.client.visit import Visit
from fedflower.data import Split
from fedflower.protocol.ridge import FEWEST_TO_HIDE_ONE, GIVEN
from fedflower.protocol.survey import HELD_OUT
from fedflower.ridge.solving import Solver
from fedflower.ridge.sums import Sums
from fedflower.strategies import Model, from_record, slot_key, starting_model
from fedflower.strategies.arrays import checksum
from fedflower.strategies.transport.records import arrays_in


class SiteImages:
    def __init__(self, visit: Visit) -> None:
        self.visit, self.worker, self.job = visit, visit.run.worker, visit.run.job
        self.split, self.rows = self.worker.training_split(visit.client), visit.rows
        self.test = self.worker.dataset.test or self.split
        self.given = self.record(GIVEN)

    def record(self, name: str) -> Model:
        return from_record(arrays_in(self.visit.content)[name]) if name in self.visit.content else {}

    @cached_property
    def told_rows(self) -> np.ndarray:
        """The training images in the sums that leave the site."""
        if not self.worker.has_own_data or self.job.config.dp_level != "none":
            return self.rows
        labels = self.split.labels[self.rows]
        return self.rows[np.bincount(labels)[labels] >= FEWEST_TO_HIDE_ONE]

    @property
    def validation_rows(self) -> np.ndarray:
        return self._dealt.get("validation", self.visit.validation_rows)

    @property
    def test_rows(self) -> np.ndarray:
        return self._dealt.get("test", self.worker.test_rows)

    @property
    def solver(self) -> Solver:
        """Of the totals that came with the question. A worker decomposes them once for all its clients."""
        known = self.visit.run.decomposed
        if (key := checksum(self.given)) not in known:
            known[key] = Solver(Sums.from_arrays(self.given))
        return known[key]

    def features(self, rows: np.ndarray, split: Split | None = None) -> np.ndarray:
        worker, split = self.worker, self.split if split is None else split
        if not self.job.config.fits_ridge:
            if worker.has_own_data:
                raise InputError("A device tells sums only of a trained model's features.")
            return pixel_features(split.images, rows)
        worker.network.load(starting_model(self.visit.content, self.visit.slot))
        return (worker.features or self.visit.run.first_features).of(split, rows)

    def told_sums(self) -> Sums:
        return Sums.of(self.features(self.told_rows), self.split.labels[self.told_rows], self.given["class_weights"])

    @cached_property
    def _dealt(self) -> Model:
        """The server may name rows only of its own data."""
        return {} if self.worker.has_own_data else self.record(slot_key(HELD_OUT, self.visit.slot))
