"""Everything that a config stands for, loaded and checked. Building one is what refuses bad input."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.experiment.inputs import Inputs
from fedflower.models.architectures import BUILT_IN, Architecture
from fedflower.models.network import Network, fast_path_agrees
from fedflower.models.weights import initial_model
from fedflower.rules import LocalRule, rule_class
from fedflower.training.optimizer import fresh_moments


@dataclass(frozen=True)
class Experiment:
    inputs: Inputs
    classes: tuple[str, ...]
    network: Network
    initial_state: dict[str, Tensor]
    first_model: dict[str, np.ndarray]

    @classmethod
    def prepare(
        cls,
        inputs: Inputs,
        classes: Sequence[str],
        device: str = "cpu",
        stored: tuple[dict[str, Tensor], bool] | None = None,
    ) -> "Experiment":
        """`stored` is a resumed run's first state dict, and whether it uses the fast path."""
        config = inputs.config
        rule = rule_class(config.local_rule)
        if len(classes) < 2:
            raise InputError(f"dataset = {config.dataset!r} has only the class {classes[0]!r}. Give it at least two.")
        if config.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise InputError("tensorboard = true needs the package: pip install tensorboard")
        architecture = Architecture.of(config, len(classes), inputs.image_size)
        if stored:
            state, fast = stored
            module = architecture.with_state(state)
        else:
            module = initial_model(config, architecture)
            state = {key: value.contiguous().clone() for key, value in module.state_dict().items()}
            fast = config.fast_path and rule.exact_on_fast_path(config)
            fast = fast and (config.model in BUILT_IN or fast_path_agrees(module, architecture))
        network = Network(module, architecture, fast, device, config.precision)
        if config.batch_size == 1 and network.batchnorm_modules():
            raise InputError(f"batch-size = 1 cannot train the BatchNorm layers of {config.model}. Use at least 2.")
        rule.check(config, network)
        first_model = {name: array.copy() for name, array in network.arrays().items()}
        if config.strategy == "cyclic" and config.keep_optimizer:
            first_model |= {name: value.cpu().numpy() for name, value in fresh_moments(config, network.flat).items()}
        return cls(inputs, tuple(classes), network, state, first_model)

    @property
    def config(self) -> Config:
        return self.inputs.config

    @cached_property
    def rule(self) -> type[LocalRule]:
        return rule_class(self.config.local_rule)

    @property
    def model_bytes(self) -> int:
        return sum(array.nbytes for array in self.first_model.values())

    @property
    def state_bytes(self) -> int:
        """Roughly what one client keeps between its rounds."""
        config = self.config
        keeps_moments = config.keep_optimizer and config.strategy != "cyclic"
        moments = (2 if config.optimizer == "adamw" else bool(config.momentum)) if keeps_moments else 0
        return int((moments + self.rule.stored_models(config)) * self.network.flat.nbytes)

    @property
    def scores_personalised(self) -> bool:
        config = self.config
        if config.personalised != "auto":
            return config.personalised == "on"
        has_local_statistics = config.batchnorm_statistics == "local" and bool(self.network.batchnorm_modules())
        return self.rule.personalises or config.strategy == "pfedla" or has_local_statistics
