"""`extra-metrics`: a function of the user's that adds numbers to each evaluation."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn

from fedflower.base.errors import InputError
from fedflower.base.plugins import load_object
from fedflower.config.values import plain
from fedflower.data.batches import Preprocessor
from fedflower.server.observers.base import FinishedRound, Observer, RunContext
from fedflower.strategies import Model
from fedflower.training.client_data import ClientData
from fedflower.training.scoring import fixed_sample

# The beginnings of the fields that a report reads, and that not every line has.
_RESERVED = ("validation_", "personalised_", "best_round", "epsilon", "imbalanced", "trained", "unscored")


class EvaluatedModel:
    """What the function gets. Each part is computed only if it is read."""

    def __init__(self, run: RunContext, weights: Model, server_round: int) -> None:
        self._run, self._weights = run, weights
        self.round, self.classes = server_round, run.job.classes

    @cached_property
    def model(self) -> nn.Module:
        """A copy, as `load_model` would give it."""
        experiment, network = self._run.experiment, self._run.experiment.network
        state = network.stock_state(self._weights, experiment.initial_state)
        return network.architecture.with_state(state).float().eval()

    @property
    def labels(self) -> np.ndarray:
        return self._test_images.labels.cpu().numpy()

    @cached_property
    def probabilities(self) -> np.ndarray:
        """A row for each test image, and a column for each class."""
        # The run's own network has the fast path and the GPU, and the function cannot have changed it.
        network = self._run.experiment.network
        network.load(self._weights)
        network.module.eval()
        with torch.no_grad():
            batches = [network(images).double().softmax(1) for images, _ in self._test_images.in_order()]
        return torch.cat(batches).cpu().numpy()

    @cached_property
    def _test_images(self) -> ClientData:
        experiment, job = self._run.experiment, self._run.job
        if not (test := experiment.inputs.dataset and experiment.inputs.dataset.test):
            raise InputError("The test images are on the devices, so only `model` can be read")
        rows, network = fixed_sample(np.arange(len(test)), experiment.config.eval_samples), experiment.network
        preprocess = Preprocessor(job.mean, job.std, job.input_size, "none", network.dtype)
        return ClientData(test, rows, preprocess, job.input_size, network.device)


class ExtraMetrics(Observer):
    """Where clients train alone, each one's model is measured, and the line has the mean."""

    def measure(self, finished: FinishedRound) -> dict[str, Any]:
        if not self.run.fleet.evaluates(finished.number):
            return {}
        clients, found = range(self.config.num_clients), defaultdict(list)
        for weights in map(self.run.fleet.store.read, clients) if self.run.job.traits.isolated else [finished.model]:
            for name, value in self._numbers(EvaluatedModel(self.run, weights, finished.number)).items():
                found["extra_" * (name in finished.line or name.startswith(_RESERVED)) + name].append(value)
        return {name: fmean(values) for name, values in found.items()}

    def _numbers(self, evaluated: EvaluatedModel) -> dict[str, float]:
        spec = self.config.extra_metrics
        function = load_object(spec, "extra-metrics")
        try:
            with torch.random.fork_rng(devices=[]):
                result = function(evaluated)
            named = result if isinstance(result, Mapping) else {spec.rpartition(":")[2]: result}
            return {str(name): float(plain(value)) for name, value in named.items()}
        except Exception as error:
            raise InputError(
                f"extra-metrics = {spec!r} failed in round {evaluated.round}: {error!r}. It takes one argument, and "
                "returns a number or a dict of numbers. Mend it, and resume with --set accept-changed-code=true."
            ) from error
