"""A client's side of a head in closed form."""

import math
import time
from typing import Any

import numpy as np

from fedflower.base.errors import InputError
from fedflower.client.causes import log
from fedflower.client.site_images import SiteImages
from fedflower.client.visit import Visit
from fedflower.data.holding_out import draws
from fedflower.protocol.ridge import CALIBRATION, COUNTS, FEWEST_TO_HIDE_ONE, WITHHELD
from fedflower.ridge.novelty import Novelty, histogram, left_out_scores
from fedflower.ridge.solving import losses_by_scale
from fedflower.ridge.sums import Sums

_OUTPUTS_TO_CALIBRATE = 200_000  # images times classes, over all clients
_HOPELESS = 1e7  # a loss that can never be the least, and that a masked sum can still carry


class RidgeAnswers:
    def __init__(self, visit: Visit) -> None:
        self._visit, self._job, self._images = visit, visit.run.job, SiteImages(visit)
        self._is_private = self._job.config.dp_level != "none"
        self._split, self._rows, self._given = self._images.split, self._images.told_rows, self._images.given
        self._labels, self._features = self._split.labels[self._rows], self._images.features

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
        sums = self._images.told_sums()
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
        rows = self._images.validation_rows
        outputs, labels = self._features(rows) @ self._given["head"], self._split.labels[rows]
        losses = losses_by_scale(outputs, labels, np.ones(len(rows)), float(self._given["images"][0]))
        return {"losses": np.minimum(losses, _HOPELESS)[None]}

    def _calibration(self) -> dict[str, Any]:
        solver = self._images.solver
        split, share = self._split, _OUTPUTS_TO_CALIBRATE / solver.total.mass.sum() / len(self._job.classes)
        groups = split.groups_or_pictures[self._rows]
        # Where a few large groups make up the data, the draws could leave none.
        lots = draws(groups, "calibration")
        is_drawn = lots < share if len(set(lots.tolist())) == len(lots) else lots <= max(share, lots.min())
        features, labels = self._features(self._rows[is_drawn]), self._labels[is_drawn]
        weights = self._given["class_weights"][labels]
        return {
            "losses": np.minimum(solver.left_out_losses(features, labels, weights, groups[is_drawn]), _HOPELESS),
            "left_out_scores": histogram(left_out_scores(solver, features, labels, weights, groups[is_drawn])),
            "validation_scores": histogram(Novelty.of(solver).scores(self._features(self._images.validation_rows))),
        }
