"""What a node builds once for a run: its data, its network, and the clients' side of the run's parts."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from flwr.app import RecordDict, UserConfig

from fedflower.base.errors import InputError
from fedflower.base.plugins import loaded_hash
from fedflower.client.node import device_budget, own_dataset, own_split, told_fingerprint
from fedflower.client.resident_models import ResidentModels
from fedflower.data import load_dataset, relabel
from fedflower.experiment.worker import Worker, structure_of
from fedflower.models.architectures import Architecture
from fedflower.models.network import Network
from fedflower.protocol.messages import Job
from fedflower.strategies import Model, Turn, strategy_class
from fedflower.strategies.aggregators import Mean
from fedflower.strategies.codecs import NoCompression
from fedflower.strategies.messages import has_neighbours, received_models
from fedflower.strategies.mixing import SumCache
from fedflower.training.device import room_for_models, set_up_process, training_device


class Equipment:
    def __init__(self, job: Job, node_config: UserConfig) -> None:
        self.job, config = job, job.config
        for spec, expected in job.plugin_hashes.items():
            if loaded_hash(spec) != expected:
                raise InputError(f"its copy of {spec} is missing, or differs from the server's")
        self.budget = device_budget(node_config)
        if self.budget:
            self.budget.check_run(config)
        set_up_process(config)
        if own_data := str(node_config.get("dataset", "")):
            own = own_dataset(own_data, config, job.image_size, job.server_has_test)
            dataset, self.fingerprint = relabel(own, job.classes), told_fingerprint(own, config, node_config)
            self.own_rows, self.own_validation_rows = own_split(own, config)
        else:
            dataset = load_dataset(config)
            self.fingerprint = dataset.fingerprint
            self.own_rows, self.own_validation_rows = np.arange(len(dataset.train)), np.arange(0)
        architecture = Architecture.of(config.replace(input_size=job.input_size), len(job.classes), job.image_size)
        network = Network(architecture.build(), architecture, job.fast_path, training_device(config), config.precision)
        self.worker = Worker(config, network, dataset, job.mean, job.std, job.traits, bool(own_data))
        self.structure = structure_of(network)
        # A strategy that works at the server alone need not be installed on the nodes.
        self.turn = strategy_class(config.strategy).client_turn if job.has_own_turn else Turn
        self.sums: SumCache = {}

    def mixed_on_the_gpu(self, content: RecordDict, slots: Sequence[int]) -> dict[int, Model]:
        """By slot, what a cohort's gossip clients receive. Empty where each has to mix for itself."""
        if len(slots) < 2 or not all(has_neighbours(content, slot) for slot in slots) or not self._resident:
            return {}
        sums = self._resident.weighted_sums([received_models(content, slot) for slot in slots])
        return dict(zip(slots, sums, strict=True))

    @cached_property
    def _resident(self) -> ResidentModels | None:
        config, network = self.job.config, self.worker.network
        is_plain = (config.aggregator, config.compression, self.turn) == (Mean.name, NoCompression.name, Turn)
        fits = config.num_clients * network.flat.nbytes <= room_for_models(network.device)
        serves = is_plain and fits and ResidentModels.serves(self.job.layout)
        return ResidentModels(config.num_clients, network.flat) if serves else None
