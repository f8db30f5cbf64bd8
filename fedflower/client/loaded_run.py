"""What a node builds once for a run: its data, its network, and the clients' side of the run's parts."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from flwr.app import RecordDict, UserConfig

from fedflower.base.plugins import loaded_hash
from fedflower.client.causes import TellableError, is_simulated
from fedflower.client.frozen_weights import frozen_weights
from fedflower.client.membership import Membership
from fedflower.client.node import device_budget
from fedflower.client.own_images import Rows, copy_of_the_servers, own_images
from fedflower.client.site_demands import check_privacy, without_small_classes
from fedflower.data import Dataset, cache, load_dataset, relabel
from fedflower.data.looks import with_looks
from fedflower.experiment.worker import Worker, structure_of
from fedflower.models.architectures import Architecture
from fedflower.protocol.messages import Job
from fedflower.ridge.solving import Solver
from fedflower.strategies import Parts, Turn
from fedflower.strategies.mixing import SumCache
from fedflower.training.device import set_up_process, training_device
from fedflower.training.features import Features
from fedflower.training.trainer import network_for


class LoadedRun:
    def __init__(self, job: Job, node_config: UserConfig, content: RecordDict) -> None:
        """`content` is the first message of the run that this process gets."""
        self.job, self.node_config, config = job, node_config, job.config
        for spec, expected in job.plugin_hashes.items():
            if loaded_hash(spec) != expected:
                raise TellableError(f"its copy of {spec} is missing, or differs from the server's")
        self.budget = device_budget(node_config)
        if self.budget:
            self.budget.check_run(config)
        set_up_process(config)
        if has_own_data := bool(node_config.get("dataset")):
            own = own_images(node_config, config, job)
            dataset, self.fingerprint, rows = relabel(own.dataset, job.classes), own.fingerprint, own.rows
            dataset = dataset if rows.test is None else replace(dataset, test=dataset.train)
            dataset, rows = without_small_classes(dataset, rows, config, node_config)
        else:
            dataset = _the_servers(job) if is_simulated() else copy_of_the_servers(node_config, job)
            if config.feature_skew and dataset.fingerprint != job.fingerprint:
                raise TellableError("its images or their partition differ from the server's, and so would their looks")
            self.fingerprint, rows = dataset.fingerprint, Rows(np.arange(len(dataset.train)), np.arange(0))
        self.own_rows, self.own_validation_rows = rows.train, rows.validation
        architecture = Architecture.of(config.replace(input_size=job.input_size), len(job.classes), job.image_size)
        network = network_for(config, architecture.build(), architecture, job.fast_path, training_device(config))
        self.worker = Worker(config, network, dataset, job.mean, job.std, job.traits, has_own_data, rows.test)
        if self.budget:
            check_privacy(job, network)
        if job.frozen_checksum:
            network.load_frozen(frozen_weights(job.frozen_checksum, content, node_config))
        self.structure = structure_of(network)
        self.parts = Parts(config, self.structure)
        # A strategy that works at the server alone need not be installed on the nodes.
        self.turn = self.parts.turn if job.has_own_turn else Turn
        self.sums: SumCache = {}
        self.decomposed: dict[str, Solver] = {}

    @cached_property
    def membership(self) -> Membership:
        return Membership(self.job, self.node_config, self.worker.network.frozen_arrays())

    @cached_property
    def first_features(self) -> Features:
        """The features for a head start, where the backbone trains afterwards."""
        return self.worker.features_of_the_backbone()


def _the_servers(job: Job) -> Dataset:
    """A worker may start late in a run, when the folder has other images than the server read."""
    cached = cache.open_kept(Path(job.cache_entry)) if job.cache_entry else None
    dataset = cached and with_looks(job.config, cached)
    return dataset if dataset and dataset.fingerprint == job.fingerprint else load_dataset(job.config)
