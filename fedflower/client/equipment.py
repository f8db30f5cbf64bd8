"""What a node builds once for a run: its data, its network, and the clients' side of the run's parts."""

import numpy as np
from flwr.app import UserConfig

from fedflower.base.errors import InputError
from fedflower.base.plugins import loaded_hash
from fedflower.client.node import device_budget, own_dataset, own_split, told_fingerprint
from fedflower.data import load_dataset, relabel
from fedflower.experiment.worker import Worker, structure_of
from fedflower.models.architectures import Architecture
from fedflower.models.network import Network
from fedflower.protocol.messages import Job
from fedflower.strategies import Turn, strategy_class
from fedflower.strategies.mixing import SumCache
from fedflower.training.device import set_up_process, training_device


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
