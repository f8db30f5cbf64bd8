"""The engine: clients' rounds, from the models that they start from to the trained ones."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.data import Dataset, Split
from fedflower.data.batches import Preprocessor
from fedflower.experiment.cohorts import why_one_at_a_time
from fedflower.experiment.simulated_faults import spoilt, wrong_labels
from fedflower.models.network import Network, as_tensor
from fedflower.models.stacked import StackedNetwork
from fedflower.rules import LocalRule, rule_of
from fedflower.strategies import Model, Structure, Traits
from fedflower.training.client_data import ClientData
from fedflower.training.cohort import CohortTrainer, steps_of
from fedflower.training.features import FeatureData, Features
from fedflower.training.optimizer import fresh_moments
from fedflower.training.private_trainer import PrivateTrainer
from fedflower.training.scoring import fixed_sample, rows_like, score
from fedflower.training.trainer import Fit, Trainer, freeze_untrained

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
    count: int = 0
    """Under `dp-level = image`: the noise, and the noised count that stands for the number of rows."""
    place: Tensor | None = None
    """Where the weights lie on the device, and go back to. Neither `model` nor the trained one then has them."""

    @property
    def weights(self) -> np.ndarray | Tensor:
        return self.model["weights"] if self.place is None else self.place


@dataclass(frozen=True)
class Trained:
    metrics: dict[str, float]
    model: Model
    state: Model
    rate_sum: float = 0.0


class Worker:
    """Serves any client of one run, alone or in a cohort, with one network."""

    def __init__(
        self,
        config: Config,
        network: Network,
        dataset: Dataset,
        mean: Sequence[float],
        std: Sequence[float],
        traits: Traits | None = None,
        has_own_data: bool = False,
        scored_rows: np.ndarray | None = None,
    ) -> None:
        """`scored_rows` are the rows of the test split that are test images, where not all are."""
        self.config, self.network, self.dataset, self.has_own_data = config, network, dataset, has_own_data
        self._scored_rows = np.arange(len(dataset.test or ())) if scored_rows is None else scored_rows
        freeze_untrained(config, network)
        self._sequential = (traits or config.traits).sequential
        self._rule_class = rule_of(config, traits)
        network.skip_autograd(self._rule_class.is_built_in)
        self._preprocess = Preprocessor(mean, std, network.architecture.input_size, config.augment, network.dtype)
        wants_cohorts = config.cohort_size > 1 and not why_one_at_a_time(config, network, traits or config.traits)
        self.cohort_size = config.cohort_size if wants_cohorts else 1
        """How many clients it trains as one batch."""
        self._scaling = list(mean), list(std), config.precision
        # A user's rule may look at the pixels, or change the backbone.
        is_frozen = config.train_only == "head" and self._rule_class.is_built_in and network.linear_head
        self.features = self.features_of_the_backbone() if is_frozen else None

    def features_of_the_backbone(self) -> Features:
        """They hold for as long as the network keeps its present weights below the head."""
        return Features(self.network, self._preprocess, self._scaling)

    def train_cohort(self, tasks: Sequence[Task]) -> Iterator[Trained]:
        """The results come in the order of `tasks`. Use each before asking for the next."""
        for start in range(0, len(tasks), self.cohort_size):
            cohort = tasks[start : start + self.cohort_size]
            is_worth_stacking = sum(len(task.rows) > 0 for task in cohort) > 1
            yield from self._train_together(cohort) if is_worth_stacking else map(self.train, cohort)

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
        correction = torch.zeros_like(self.network.flat) if task.correction else None
        if task.correction and correction is not None:
            correction[self.network.travelling] = self._on_device(task.correction["weights"])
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

        metrics = self._metrics(task, rule.trainer, fit, rule.logged_metrics())
        if self._scores_clients(task):
            metrics["client_accuracy"] = self.score_test()[1]
        for name, (tensor, value) in received.items():
            rule.state[_PRIVATE + name] = tensor.clone()
            tensor.copy_(value)
        seconds = time.perf_counter() - began
        model = self._as_sent(task, rule.trainer, self.network.flat[self.network.travelling])
        model |= self.network.other_arrays() | (_as_arrays(moments) if travels else {})
        # To the microsecond, the time would tell how many images were really drawn.
        metrics["seconds_training"] = math.ceil(seconds) if task.count and self.has_own_data else seconds
        return Trained(metrics, model, _as_arrays(rule.state), fit.rate_sum)

    def _train_together(self, given: Sequence[Task]) -> list[Trained]:
        began, config = time.perf_counter(), self.config
        order = sorted(range(len(given)), key=lambda index: -steps_of(config, len(given[index].rows)))
        tasks = [given[index] for index in order]
        trainers = [self._trainer(task, {}) for task in tasks]
        weights = self._stacked([task.weights for task in tasks], self.network.flat)
        moments = {
            name: self._stacked([task.state.get(name) if config.keep_optimizer else None for task in tasks], fresh)
            for name, fresh in fresh_moments(config, self.network.flat).items()
        }
        corrections = [task.correction["weights"] if task.correction else None for task in tasks]
        correction = self._stacked(corrections, self.network.flat) if any(task.correction for task in tasks) else None
        cohort = CohortTrainer(self._stacked_network, trainers, weights)
        fits = cohort.fit(self._rule_class.cohort_gradients, moments, correction)

        trained = weights.cpu() if tasks[0].place is None else weights
        kept = _as_arrays(moments) if config.keep_optimizer else {}
        results = {}
        for row, (task, trainer, fit) in enumerate(zip(tasks, trainers, fits, strict=True)):
            metrics = self._metrics(task, trainer, fit, {})
            if self._scores_clients(task):
                self.network.flat.copy_(weights[row])
                metrics["client_accuracy"] = self.score_test()[1]
            model = self._as_sent(task, trainer, trained[row])
            state = task.state | {name: rows[row] for name, rows in kept.items()}
            results[order[row]] = Trained(metrics, model, state, fit.rate_sum)
        seconds_per_image = (time.perf_counter() - began) / sum(fit.images for fit in fits)
        for result in results.values():
            result.metrics["seconds_training"] = seconds_per_image * result.metrics["images"]
        return [results[index] for index in range(len(given))]

    @cached_property
    def _stacked_network(self) -> StackedNetwork:
        return StackedNetwork(self.network)

    def _stacked(self, arrays: Sequence[np.ndarray | Tensor | None], like: Tensor) -> Tensor:
        """A row on the device for each array, and zeros for None."""
        rows = torch.empty(len(arrays), len(like), dtype=like.dtype, device=self.network.device)
        if any(array is None for array in arrays):
            rows.zero_()
        for row, array in zip(rows, arrays, strict=True):
            if array is not None:
                row.copy_(as_tensor(array))
        return rows

    def _metrics(self, task: Task, trainer: Trainer, fit: Fit, logged: dict[str, float]) -> dict[str, float]:
        images = trainer.images_seen
        if self.config.dp_level != "none":  # no noise protects a loss, or what a rule logs
            return {"num-examples": len(trainer.data) if images else 0, "images": images}
        metrics: dict[str, float] = {"num-examples": len(task.rows) if fit.images else 0}
        metrics |= {"train_loss": fit.mean_loss, "images": images, **logged}
        return metrics | ({"received_loss": fit.first_loss} if fit.images else {})

    def _scores_clients(self, task: Task) -> bool:
        return self.config.eval_clients and self.config.evaluates(task.server_round) and self.dataset.test is not None

    def _as_sent(self, task: Task, trainer: Trainer, weights: Tensor) -> Model:
        if (fault := self.config.fault_of(task.client)) not in ("", "wrong-labels"):
            start, end = (as_tensor(each).cpu().numpy() for each in (task.weights, weights))
            rng = trainer.generator("fault")
            weights = as_tensor(spoilt(fault, self.config.fault_scale, start, end, self.network, rng))
        if task.place is None:
            return {"weights": weights.cpu().numpy()}
        task.place.copy_(weights)
        return {}

    def score_personalised(self, task: Task) -> dict[str, float]:
        """The scores are empty where there are no test images for the client."""
        if (test := self.dataset.test) is None or not len(rows := self._personal_test_rows(task, test)):
            return {}
        rule = self._begin(task)
        self._put_in_private_tensors(rule)
        rule.personalise()
        return {"personalised_accuracy": score(self.network, self.data(test, rows))[1]}

    def loss_of(self, client: int, rows: np.ndarray, model: Model) -> float:
        """The model's mean cross-entropy on a client's training images, and 0 where it has none."""
        if self.config.dp_level != "none":
            raise InputError("No noise protects a loss, so this method cannot run privately.")
        self.network.load(model)
        return score(self.network, self.data(self.training_split(client), rows))[0] if len(rows) else 0.0

    def score_test(self, threads: int = 1) -> tuple[float, float]:
        """Loss and accuracy of the weights that the network now holds."""
        assert self.dataset.test is not None
        return score(self.network, self.data(self.dataset.test, self.test_rows), threads)

    @property
    def test_rows(self) -> np.ndarray:
        return fixed_sample(self._scored_rows, self.config.eval_samples)

    def data(self, split: Split, rows: np.ndarray, is_augmented: bool = False) -> ClientData:
        if self.features and not is_augmented:
            return FeatureData(split, rows, self.features, self.network.device)
        return ClientData(split, rows, self._preprocess, self.network.architecture.input_size, self.network.device)

    def _personal_test_rows(self, task: Task, test: Split) -> np.ndarray:
        """Its own site's, or else those that belong to no site, in its own label proportions."""
        owners = np.full(len(test), -1) if self.dataset.test_owners is None else self.dataset.test_owners
        if len(own := np.flatnonzero(owners == task.client)):
            return fixed_sample(own, self.config.personalised_samples)
        shared = self._scored_rows[owners[self._scored_rows] < 0]
        if self.has_own_data and self.config.dp_level != "none":  # the proportions would tell of its training labels
            return fixed_sample(shared, self.config.personalised_samples)
        return shared[rows_like(self.config, task.client, self.dataset.train.labels[task.rows], test.labels[shared])]

    def _begin(self, task: Task) -> LocalRule:
        self.network.load({**task.model, "weights": task.weights})
        state = {name: self._on_device(array) for name, array in task.state.items()}
        return self._rule_class(self._trainer(task, state))

    def training_split(self, client: int) -> Split:
        split = self.dataset.train
        if self.config.fault_of(client) == "wrong-labels":
            split = replace(split, labels=wrong_labels(split.labels, len(self.dataset.classes)))
        return split

    def _trainer(self, task: Task, state: dict[str, Tensor]) -> Trainer:
        data = self.data(self.training_split(task.client), task.rows, self.config.augment != "none")
        arguments = self.config, self.network, data, task.client, task.server_round, state, self._sequential
        if self.config.dp_level == "image":
            return PrivateTrainer(*arguments, noise_multiplier=task.noise_multiplier, count=task.count)
        return Trainer(*arguments)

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
    """What the array "weights" holds, and where."""
    layers = [("weights", _joined(spans)) for spans in map(network.in_travelling, network.layers()) if spans]
    statistics = _joined(network.in_travelling(network.statistics))
    dormant = [span.start for span in network.in_travelling(filter(network.is_dormant, network.parameters))]
    trained = network.in_travelling(each for each in network.parameters if network.tensors[each.name].requires_grad)
    return Structure(layers, "weights", statistics, dormant, trained)


def _joined(spans: Sequence[slice]) -> slice:
    return slice(spans[0].start, spans[-1].stop) if spans else slice(0, 0)


def _as_arrays(tensors: dict[str, torch.Tensor]) -> Model:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
