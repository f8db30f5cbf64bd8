"""One client's round, from the received model to the one it returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedflower.config import Config
from fedflower.data import Dataset, Split
from fedflower.data.batches import Preprocessor
from fedflower.models.network import Network, as_tensor
from fedflower.rules import LocalRule, rule_class
from fedflower.strategies import Model
from fedflower.training.client_data import ClientData
from fedflower.training.optimizer import fresh_moments
from fedflower.training.scoring import fixed_sample, rows_like, score
from fedflower.training.trainer import Trainer

_PRIVATE = "private."


@dataclass(frozen=True)
class Task:
    client: int
    server_round: int
    rows: np.ndarray
    model: Model
    state: Model


@dataclass(frozen=True)
class Trained:
    metrics: dict[str, float]
    model: Model
    state: Model


class Worker:
    """Serves any client of one run, one at a time, with one network."""

    def __init__(
        self, config: Config, network: Network, dataset: Dataset, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        self.config, self.network, self.dataset = config, network, dataset
        self._rule_class = rule_class(self.config.local_rule)
        self._preprocess = Preprocessor(mean, std, network.architecture.input_size, config.augment, network.dtype)

    def train(self, task: Task) -> Trained:
        """The outcome's model is a view of the network, good until the next call."""
        config, rule = self.config, self._begin(task)
        received = self._put_in_private_tensors(rule)
        rule.prepare()
        moments = fresh_moments(config, self.network.flat)
        travels = config.keep_optimizer and config.strategy == "cyclic"
        if travels:
            moments = {name: self._on_device(task.model[name]).clone() for name in moments}
        elif config.keep_optimizer:
            moments = {name: rule.state.setdefault(name, fresh) for name, fresh in moments.items()}
        fit = rule.trainer.fit(rule.gradients, rule.segments, config.local_epochs, "train", moments)
        rule.finish()

        metrics: dict[str, float] = {"num-examples": len(task.rows) if fit.images else 0}
        metrics |= {"train_loss": fit.mean_loss, "images": rule.trainer.images_seen}
        if config.eval_clients and config.evaluates(task.server_round) and self.dataset.test is not None:
            metrics["client_accuracy"] = self.score_test()[1]
        for name, (tensor, value) in received.items():
            rule.state[_PRIVATE + name] = tensor.clone()
            tensor.copy_(value)
        model = self.network.arrays() | (_as_arrays(moments) if travels else {})
        return Trained(metrics, model, _as_arrays(rule.state))

    def score_personalised(self, task: Task) -> dict[str, float]:
        """On test images in the client's own label proportions. Empty where there are none."""
        if (test := self.dataset.test) is None:
            return {}
        rows = rows_like(self.config, task.client, self.dataset.train.labels[task.rows], test.labels)
        if not len(rows):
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

    def _begin(self, task: Task) -> LocalRule:
        self.network.load(task.model)
        state = {name: self._on_device(array) for name, array in task.state.items()}
        data = self.data(self.dataset.train, task.rows)
        return self._rule_class(Trainer(self.config, self.network, data, task.client, task.server_round, state))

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


def _as_arrays(tensors: dict[str, torch.Tensor]) -> Model:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
