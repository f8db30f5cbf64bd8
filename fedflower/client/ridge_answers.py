"""A client's side of a head in closed form."""

import math
import time
from typing import Any

import numpy as np

from fedflower.base.errors import InputError
from fedflower.client.causes import log
from fedflower.client.visit import Visit
from fedflower.data.holding_out import draws
from fedflower.protocol.ridge import CALIBRATION, COUNTS, FEWEST_TO_HIDE_ONE, GIVEN, WITHHELD
from fedflower.ridge.novelty import Novelty, histogram, left_out_scores
from fedflower.ridge.solving import Solver, losses_by_scale
from fedflower.ridge.sums import Sums
from fedflower.strategies import from_record, starting_model
from fedflower.strategies.arrays import checksum

_OUTPUTS_TO_CALIBRATE = 200_000  # images times classes, over all clients


class RidgeAnswers:
    def __init__(self, visit: Visit) -> None:
        self._visit, self._worker, self._job = visit, visit.run.worker, visit.run.job
        self._is_private = self._job.config.dp_level != "none"
        self._split = self._worker.training_split(visit.client)
        self._given = from_record(visit.content.array_records[GIVEN]) if GIVEN in visit.content else {}
        labels = self._split.labels[visit.rows]
        hides = self._worker.has_own_data and not self._is_private
        self._rows = visit.rows[np.bincount(labels)[labels] >= FEWEST_TO_HIDE_ONE] if hides else visit.rows
        self._labels = self._split.labels[self._rows]

    def answer(self, question: str) -> dict[str, Any]:
        if self._is_private:
            if question == COUNTS:
                raise InputError("In a private run, a client tells no counts.")
            return self._validation_losses() if question == CALIBRATION else self._noised_sums()
        if question == COUNTS:
            return {"counts": np.bincount(self._labels, minlength=len(self._job.classes))}
        return self._calibration() if question == CALIBRATION else self._sums()

    def _sums(self) -> dict[str, Any]:
        began, images = time.perf_counter(), len(self._rows)
        if withheld := np.setdiff1d(self._visit.rows, self._rows).tolist():
            classes = sorted({self._job.classes[label] for label in self._split.labels[withheld]})
            log(f"The ridge sums leave out the classes {classes}, which have under {FEWEST_TO_HIDE_ONE} images here.")
        sums = Sums.of(self._features(self._rows), self._labels, self._given["class_weights"])
        told = {"num-examples": images, "images": images, WITHHELD: len(withheld)}
        return sums.to_arrays() | told | {"seconds_training": time.perf_counter() - began}

    def _noised_sums(self) -> dict[str, Any]:
        """The weights are not the server's to choose here, since they would raise what one image adds."""
        began, (noise_multiplier, count) = time.perf_counter(), self._visit.private_terms
        paid = self._visit.pay(len(self._rows))
        features = self._features(self._rows)
        features[~np.isfinite(features).all(axis=1)] = 0  # a NaN would give its image away
        sums = Sums.of(features, self._labels, np.ones(len(self._job.classes))).noised(noise_multiplier)
        told = {"num-examples": count, "images": count, "seconds_training": math.ceil(time.perf_counter() - began)}
        return sums.to_arrays() | told | paid

    def _validation_losses(self) -> dict[str, Any]:
        rows = self._visit.validation_rows
        outputs, labels = self._features(rows) @ self._given["head"], self._split.labels[rows]
        return {"losses": losses_by_scale(outputs, labels, np.ones(len(rows)), float(self._given["images"][0]))[None]}

    def _calibration(self) -> dict[str, Any]:
        known = self._visit.run.decomposed  # a worker decomposes the totals once for all its clients
        if (key := checksum(self._given)) not in known:
            known[key] = Solver(Sums.from_arrays(self._given))
        solver = known[key]
        split, share = self._split, _OUTPUTS_TO_CALIBRATE / solver.total.mass.sum() / len(self._job.classes)
        groups = split.groups_or_pictures[self._rows]
        # Where a few large groups make up the data, the draws could leave none.
        lots = draws(groups, "calibration")
        is_drawn = lots < share if len(set(lots.tolist())) == len(lots) else lots <= max(share, lots.min())
        features, labels = self._features(self._rows[is_drawn]), self._labels[is_drawn]
        weights = self._given["class_weights"][labels]
        return {
            "losses": solver.left_out_losses(features, labels, weights, groups[is_drawn]),
            "left_out_scores": histogram(left_out_scores(solver, features, labels, weights, groups[is_drawn])),
            "validation_scores": histogram(Novelty.of(solver).scores(self._features(self._visit.validation_rows))),
        }

    def _features(self, rows: np.ndarray) -> np.ndarray:
        worker = self._worker
        worker.network.load(starting_model(self._visit.content, self._visit.slot))
        return (worker.features or self._visit.run.first_features).of(self._split, rows)
