"""The server's side of a head in closed form: it adds the clients' sums, solves, and has them calibrate."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fedflower.base.errors import InputError, RunError
from fedflower.base.text import counted
from fedflower.protocol.events import note
from fedflower.protocol.ridge import CALIBRATION, COUNTS, FEWEST_TO_HIDE_ONE, GIVEN, SUMS, WITHHELD
from fedflower.ridge.novelty import Novelty, threshold_from
from fedflower.ridge.solving import SCALES, Solver, least_loss
from fedflower.ridge.sums import Sums, balancing_weights, largest_noise_eigenvalue
from fedflower.runs.novelty_file import write_novelty
from fedflower.server.hosted_fleet import HostedFleet
from fedflower.server.totals import total_of
from fedflower.strategies import Model, RoundStrategy, from_record, to_record
from fedflower.strategies.result import Replies
from fedflower.training.ridge_head import with_head

_USUAL_MARGIN = 4.0  # between the logit of an image's class and the others


class HeadStart:
    def __init__(self, strategy: RoundStrategy, fleet: HostedFleet, folder: Path) -> None:
        self._strategy, self._fleet, self._folder = strategy, fleet, folder
        self._config, self._network = fleet.config, fleet.experiment.network

    def __call__(self) -> tuple[Model, Replies]:
        """The first model with the fitted head, and how the clients answered when they were asked for their sums."""
        clients: Sequence[int] = range(self._config.num_clients)
        weights = np.ones(len(self._fleet.experiment.classes))
        if self._config.loss == "balanced":
            told, replies = self._total(clients, COUNTS, None)
            clients, counts = replies.answered, told.get("counts", 0 * weights)
            weights = balancing_weights(counts)
        arrays, replies = self._total(clients, SUMS, {"class_weights": weights})
        self._tell_what_was_withheld(replies)
        if not arrays or not arrays["targets"].any():
            raise InputError(
                f"No client has told sums. A device needs {FEWEST_TO_HIDE_ONE} training images of a class."
            )
        is_private = self._config.dp_level != "none"
        head = self._private(arrays, replies.answered) if is_private else self._exact(arrays, weights, replies.answered)
        return with_head(self._network, from_record(self._strategy.loop.arrays), head), replies

    def _exact(self, arrays: Model, weights: np.ndarray, clients: Sequence[int]) -> np.ndarray:
        solver = Solver(Sums.from_arrays(arrays))
        told = self._total(clients, CALIBRATION, arrays | {"class_weights": weights})[0]
        if not (told and told["losses"].any()):
            raise RunError("No client has helped to calibrate the head. Resume the run when they are back.")
        penalty, scale = least_loss(told["losses"])
        self._strategy.extra_metrics |= {"ridge_lambda": penalty, "ridge_scale": scale}
        limit = threshold_from(told["validation_scores"], told["left_out_scores"])
        if self._config.train_only == "head" and limit is not None:
            write_novelty(self._folder, Novelty.of(solver, limit))
        return solver.calibrated_head(told["losses"])

    def _private(self, arrays: Model, clients: Sequence[int]) -> np.ndarray:
        """Nothing may be learnt from left-out training images, so lambda follows from the noise."""
        total, budget = Sums.from_arrays(arrays), self._fleet.budget
        assert budget is not None
        noise = largest_noise_eigenvalue([budget.noise_multiplier_of(client) for client in clients], len(total.gram))
        head = Solver(total, noise).head(noise)
        outputs = (total.targets / np.linalg.norm(total.targets, axis=0)).T @ head
        head *= _USUAL_MARGIN / np.mean(np.diag(outputs) - outputs.mean(axis=1)) / self._feature_length()
        self._strategy.extra_metrics["ridge_lambda"] = noise
        if self._config.validation_share:
            centred = head / SCALES[len(SCALES) // 2]
            images = self._config.validation_share * sum(map(budget.count_of, clients))
            told = self._total(clients, CALIBRATION, {"head": centred, "images": np.array([images])})[0]
            if told and told["losses"].any():
                return centred * SCALES[told["losses"].argmin()]
        note("The probabilities of a private head are calibrated only on validation images. Set validation-share.")
        return head

    def _total(self, clients: Sequence[int], question: str, given: Model | None) -> tuple[Model, Replies]:
        """The answers' arrays, added in the order of the clients. Only a question with `given` needs the model."""
        loop, inputs = self._strategy.loop, (self._strategy.store.read(), given) if given else ({}, {})
        payload = loop.with_first_model({GIVEN: to_record(given)} if given else None)
        return total_of(self._fleet, loop.channel, clients, question, payload, *inputs)

    @torch.no_grad()
    def _feature_length(self) -> float:
        """The length for coarse noise stands in for that of the private images."""
        network, size = self._network, self._network.architecture.input_size
        assert network.linear_head is not None
        coarse = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(network.flat)
        images = torch.nn.functional.interpolate(coarse, (size, size), mode="bilinear")
        return (
            float(network.linear_head.features_and_logits(network.module.eval(), images)[0].norm(dim=1).mean()) or 1.0
        )

    def _tell_what_was_withheld(self, replies: Replies) -> None:
        if withheld := {client: int(told[WITHHELD]) for client, told in replies.metrics.items() if told.get(WITHHELD)}:
            images, devices = counted(sum(withheld.values()), "image"), self._fleet.describe(list(withheld))
            note(
                f"The head lacks {images} of {devices}. A device leaves out a class with under "
                f"{FEWEST_TO_HIDE_ONE} images, which its sums would give away."
            )
