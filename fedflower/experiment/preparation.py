"""Everything that a config stands for, loaded and checked. Building one is what refuses bad input."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.experiment.choices import describe_round, describe_training
from fedflower.experiment.inputs import Inputs
from fedflower.experiment.worker import structure_of
from fedflower.models.adapters import is_adapter
from fedflower.models.architectures import BUILT_IN, Architecture
from fedflower.models.network import Network, fast_path_agrees
from fedflower.models.provenance import Provenance, Scaling
from fedflower.models.weights import file_content, initial_model_and_notes
from fedflower.privacy.refusals import check_settings
from fedflower.ridge.sums import check_size, sums_bytes
from fedflower.rules import LocalRule, rule_of
from fedflower.strategies import Fleet, Layout, Model, Parts, RoundCost, RoundStrategy, Setup, build_strategy
from fedflower.strategies.arrays import with_parts
from fedflower.strategies.part import is_exact_on_fast_path
from fedflower.training.optimizer import fresh_moments
from fedflower.training.trainer import network_for, trains_batchnorm


@dataclass(frozen=True)
class Experiment:
    inputs: Inputs
    classes: tuple[str, ...]
    network: Network
    initial_state: dict[str, Tensor]
    first_model: dict[str, np.ndarray]
    model_notes: tuple[str, ...] = ()

    @classmethod
    def prepare(
        cls,
        inputs: Inputs,
        classes: Sequence[str],
        device: str = "cpu",
        stored: tuple[dict[str, Tensor], Mapping[str, Any]] | None = None,
    ) -> "Experiment":
        """`stored` is a resumed run's first state dict, and its run.json."""
        config = inputs.config
        rule, parts = rule_of(config), Parts(config)
        parts.check()
        rule_is_exact, *parts_are_exact = (is_exact_on_fast_path(kind, config) for kind in (rule, *parts.classes))
        if len(classes) < 2:
            raise InputError(f"dataset = {config.dataset!r} has only the class {classes[0]!r}. Give it at least two.")
        if config.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise InputError("tensorboard = true needs the package: pip install tensorboard")
        package = "mlflow-skinny" if config.tracker == "mlflow" else config.tracker
        if config.tracker != "none" and importlib.util.find_spec(config.tracker) is None:
            raise InputError(f"tracker = {config.tracker} needs the package: pip install {package}")
        if inputs.dataset and inputs.dataset.owner_names:
            inputs.links()  # without such names, the devices' may be meant
        architecture = Architecture.of(inputs.data_config, len(classes), inputs.image_size)
        if stored:
            state, fast = stored[0], stored[1]["fast_path"]
            module, notes = architecture.with_state(state), list[str]()
        else:
            module, notes = initial_model_and_notes(config, architecture, classes)
            state = {key: value.contiguous().clone() for key, value in module.state_dict().items()}
            fast = config.fast_path and rule_is_exact
            if config.model in BUILT_IN:  # their fast path passes the adapters by
                fast = fast and config.train_only != "lora"
            else:  # a private step runs under `vmap`, where only the stock model is known to work
                fast = fast and config.dp_level != "image" and fast_path_agrees(module, architecture)
        network = network_for(config, module, architecture, fast, device)
        # Without dormant weights, the fast path is exact whatever a part does to the numbers.
        if not stored and structure_of(network).dormant and not all(parts_are_exact):
            network = network_for(config, architecture.with_state(state), architecture, False, device)
        if stored[1].get("frozen_bytes") if stored else config.train_only != "all":
            network.hold_back_frozen()
        check_settings(config, trains_batchnorm(config, network), rule.private and rule.loss is LocalRule.loss)
        if config.batch_size == 1 and trains_batchnorm(config, network):
            raise InputError(f"batch-size = 1 cannot train the BatchNorm layers of {config.model}. Use at least 2.")
        rule.check(config, network)
        _check_head_and_adapters(config, network)
        first_model = {name: array.copy() for name, array in network.arrays().items()}
        if config.traits.sequential and config.keep_optimizer:
            first_model |= {name: value.cpu().numpy() for name, value in fresh_moments(config, network.flat).items()}
        experiment = cls(inputs, tuple(classes), network, state, first_model, tuple(notes))
        experiment.cost  # noqa: B018 (a strategy that cannot be built is refused now)
        return experiment

    @property
    def config(self) -> Config:
        return self.inputs.config

    @property
    def notes(self) -> list[str]:
        """How the weights and the graph were read, and what the model expects."""
        return [*self.model_notes, *self.inputs.notes]

    @property
    def choices(self) -> list[str]:
        """Who trains, and how: the values that the product chooses where the user has not."""
        config, size = self.config, self.network.architecture.input_size
        return [*describe_round(config, self.cost.clients), describe_training(config, size, self.inputs.image_size)]

    def weights_file(self, model: Model, server_round: int) -> bytes:
        """A stock state dict, with all that a later run needs to start from it."""
        mean, std = self.inputs.normalization
        provenance = Provenance(
            classes=self.classes,
            input_size=self.network.architecture.input_size,
            normalization=Scaling(mean=mean, std=std),
        )
        return file_content(self.network.stock_state(model, self.initial_state), provenance.metadata(server_round))

    @cached_property
    def rule(self) -> type[LocalRule]:
        return rule_of(self.config)

    def build_strategy(self, fleet: Fleet) -> RoundStrategy:
        try:
            return build_strategy(self.config, Setup(fleet, self.inputs.topology, structure_of(self.network)))
        except InputError:
            raise
        except Exception as error:
            parts = ", ".join(part.label for part in Parts(self.config).classes)
            raise InputError(
                f"Building the strategy, the aggregator and the codec ({parts}) raised {error!r}. "
                "A class whose constructor takes other arguments than its parent's needs its own `from_config`."
            ) from None

    @cached_property
    def layout(self) -> Layout:
        """The arrays of a whole message: the model, and the strategy's further parts."""
        return Layout.of(with_parts(self.first_model, self._trial_strategy.further_parts(self.first_model)))

    @cached_property
    def cost(self) -> RoundCost:
        return RoundCost.of(self._trial_strategy, self.model_bytes)

    @cached_property
    def _trial_strategy(self) -> RoundStrategy:
        return self.build_strategy(Fleet(self.config.num_clients, seed=self.config.seed))

    @property
    def model_bytes(self) -> int:
        return self.layout.nbytes

    @cached_property
    def frozen(self) -> Model:
        """The weights that a client gets once, since they never train."""
        return self.network.frozen_arrays()

    @property
    def sums_bytes(self) -> int:
        """What each client sends for a ridge head. It gets as much back, to calibrate that."""
        head = self.network.linear_head if self.config.fits_ridge else None
        return sums_bytes(head.width, len(self.classes)) if head else 0

    @property
    def is_compressed(self) -> bool:
        return self._trial_strategy.loop.compressor is not None

    @property
    def state_bytes(self) -> int:
        """Roughly what one client keeps between its rounds."""
        config = self.config
        keeps_moments = config.keep_optimizer and not config.traits.sequential
        moments = (2 if config.optimizer == "adamw" else bool(config.momentum)) if keeps_moments else 0
        models = moments + self.rule.stored_models(config) + self._trial_strategy.client_turn.stored_models
        for_codec = (3 if config.traits.uses_graph else 1) * self.model_bytes * self.is_compressed
        return int(models * self.network.flat.nbytes + for_codec)

    @property
    def scores_personalised(self) -> bool:
        config = self.config
        if config.personalised != "auto":
            return config.personalised == "on"
        has_local_statistics = config.batchnorm_statistics == "local" and bool(self.network.batchnorm_modules())
        return self.rule.personalises or config.traits.personalises or has_local_statistics


def _check_head_and_adapters(config: Config, network: Network) -> None:
    if config.train_only == "lora" and not any(is_adapter(segment.name) for segment in network.parameters):
        raise InputError(f"model = {config.model} has no plain linear layer or convolution below its head to adapt.")
    if not config.fits_ridge:
        return
    if config.traits.isolated:
        raise InputError(f"Under strategy = {config.strategy} no client learns from another. Leave out head-start.")
    if not network.linear_head:
        raise InputError(
            f"The logits of model = {config.model} are no linear function of its last layer's input, so that layer has "
            "no closed form. Train it with strategy = fedavg and train-only = head."
        )
    check_size(network.linear_head.width, network.architecture.num_classes, config.model)
