"""The engine: clients' rounds, from the models that they start from to the trained ones."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import Dataset, Split
from fedflower.data.batches import Preprocessor
from fedflower.experiment.simulated_faults import spoilt, wrong_labels
from fedflower.models.network import Network, as_tensor
from fedflower.rules import LocalRule, rule_class
from fedflower.strategies import Model, Structure, Traits
from fedflower.training.client_data import ClientData
from fedflower.training.optimizer import fresh_moments
from fedflower.training.private_trainer import PrivateTrainer
from fedflower.training.scoring import fixed_sample, rows_like, score
from fedflower.training.trainer import Trainer, freeze_untrained

_PRIVATE = "private."


@dataclass(frozen=True)
class Task:
    client: int
    server_round: int
    rows: np.ndarray
    model: Model
    state: Model
    correction: Model | None = None
    noise_multiplier: float = 0.0
    """Under `dp-level = image`."""


@dataclass(frozen=True)
class Trained:
    metrics: dict[str, float]
    model: Model
    state: Model
    rate_sum: float = 0.0


class Worker:
    """Serves any client of one run, one at a time, with one network."""

    cohort_size = 1
    """How many clients it would like to get together."""

    def __init__(
        self,
        config: Config,
        network: Network,
        dataset: Dataset,
        mean: Sequence[float],
        std: Sequence[float],
        traits: Traits | None = None,
        has_own_data: bool = False,
    ) -> None:
        self.config, self.network, self.dataset, self.has_own_data = config, network, dataset, has_own_data
        freeze_untrained(config, network)
        self._sequential = (traits or config.traits).sequential
        self._rule_class = rule_class(self.config.local_rule)
        self._preprocess = Preprocessor(mean, std, network.architecture.input_size, config.augment, network.dtype)

    def train_cohort(self, tasks: Sequence[Task]) -> Iterator[Trained]:
        """In the order of `tasks`. Use each result before asking for the next."""
        return map(self.train, tasks)

    def train(self, task: Task) -> Trained:
        """The result's model is a view of the network, good until the next call."""
        began = time.perf_counter()
        config, rule = self.config, self._begin(task)
        received = self._put_in_private_tensors(rule)
        rule.prepare()
        moments = fresh_moments(config, self.network.flat)
        travels = config.keep_optimizer and self._sequential
        if travels:
            moments = {name: self._on_device(task.model[name]).clone() for name in moments}
        elif config.keep_optimizer:
            moments = {name: rule.state.setdefault(name, fresh) for name, fresh in moments.items()}
        correction = self._on_device(task.correction["weights"]).to(self.network.dtype) if task.correction else None
        fit = rule.trainer.fit(
            rule.gradients,
            rule.segments,
            config.local_epochs,
            "train",
            moments,
            steps=config.local_steps,
            correction=correction,
        )
        rule.finish()
        if config.loss == "balanced" and fit.images and not rule.trainer.has_used_its_loss:
            raise InputError(f"local-rule = {config.local_rule} ignores loss = balanced. Call trainer.cross_entropy.")

        metrics: dict[str, float] = {"num-examples": len(task.rows) if fit.images else 0}
        metrics |= {"train_loss": fit.mean_loss, "images": rule.trainer.images_seen, **rule.logged_metrics()}
        if fit.images:
            metrics["received_loss"] = fit.first_loss
        if config.dp_level != "none":  # no noise protects a loss, or what a rule logs
            images = rule.trainer.images_seen
            metrics = {"num-examples": len(task.rows) if images else 0, "images": images}
        if config.eval_clients and config.evaluates(task.server_round) and self.dataset.test is not None:
            metrics["client_accuracy"] = self.score_test()[1]
        for name, (tensor, value) in received.items():
            rule.state[_PRIVATE + name] = tensor.clone()
            tensor.copy_(value)
        model = self.network.arrays() | (_as_arrays(moments) if travels else {})
        if (fault := config.fault_of(task.client)) not in ("", "wrong-labels"):
            start, rng = task.model["weights"], rule.trainer.generator("fault")
            model["weights"] = spoilt(fault, config.fault_scale, start, model["weights"], self.network, rng)
        metrics["seconds_training"] = time.perf_counter() - began
        return Trained(metrics, model, _as_arrays(rule.state), fit.rate_sum)

    def score_personalised(self, task: Task) -> dict[str, float]:
        """Empty where there are no test images for the client."""
        if (test := self.dataset.test) is None or not len(rows := self._personal_test_rows(task, test)):
            return {}
        rule = self._begin(task)
        self._put_in_private_tensors(rule)
        rule.personalise()
        return {"personalised_accuracy": score(self.network, self.data(test, rows))[1]}

    def score_test(self, threads: int = 1) -> tuple[float, float]:
        """Loss and accuracy of the weights that the network now holds."""
        assert self.dataset.test is not None
        return score(self.network, self.data(self.dataset.test, self.test_rows), threads)

    @property
    def test_rows(self) -> np.ndarray:
        return fixed_sample(np.arange(len(self.dataset.test or ())), self.config.eval_samples)

    def data(self, split: Split, rows: np.ndarray) -> ClientData:
        return ClientData(split, rows, self._preprocess, self.network.architecture.input_size, self.network.device)

    def _personal_test_rows(self, task: Task, test: Split) -> np.ndarray:
        """Its own site's, or else those that belong to no site, in its own label proportions."""
        owners = np.full(len(test), -1) if self.dataset.test_owners is None else self.dataset.test_owners
        if len(own := np.flatnonzero(owners == task.client)):
            return fixed_sample(own, self.config.personalised_samples)
        shared = np.flatnonzero(owners < 0)
        if self.has_own_data and self.config.dp_level != "none":  # the proportions would tell of its training labels
            return fixed_sample(shared, self.config.personalised_samples)
        return shared[rows_like(self.config, task.client, self.dataset.train.labels[task.rows], test.labels[shared])]

    def _begin(self, task: Task) -> LocalRule:
        self.network.load(task.model)
        state = {name: self._on_device(array) for name, array in task.state.items()}
        split = self.dataset.train
        if self.config.fault_of(task.client) == "wrong-labels":
            split = replace(split, labels=wrong_labels(split.labels, len(self.dataset.classes)))
        data = self.data(split, task.rows)
        arguments = self.config, self.network, data, task.client, task.server_round, state, self._sequential
        if self.config.dp_level == "image":
            return self._rule_class(PrivateTrainer(*arguments, noise_multiplier=task.noise_multiplier))
        return self._rule_class(Trainer(*arguments))

    def _put_in_private_tensors(self, rule: LocalRule) -> dict[str, tuple[Tensor, Tensor]]:
        """Returns each such tensor with its received value, which is what goes back to the server."""
        tensors, received = self.network.tensors | self.network.counters, {}
        for name in rule.private_tensors():
            tensor = tensors[name].detach()
            received[name] = tensor, tensor.clone()
            tensor.copy_(rule.state.get(_PRIVATE + name, tensor))
        return received

    def _on_device(self, array: np.ndarray) -> Tensor:
        return as_tensor(array).to(self.network.device)


def structure_of(network: Network) -> Structure:
    layers = [("weights", slice(layer[0].span.start, layer[-1].span.stop)) for layer in network.layers()]
    buffers = network.statistics
    statistics = slice(buffers[0].span.start, buffers[-1].span.stop) if buffers else slice(0, 0)
    dormant = [segment.span.start for segment in network.parameters if network.is_dormant(segment)]
    trained = [segment.span for segment in network.parameters if network.tensors[segment.name].requires_grad]
    return Structure(layers, "weights", statistics, dormant, trained)


def _as_arrays(tensors: dict[str, torch.Tensor]) -> Model:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
