"""A node's own settings and surroundings."""

import os
import sys
from pathlib import Path

from flwr.app import UserConfig

import fedflower
from fedflower.base.errors import InputError, did_you_mean
from fedflower.client.warm import IDLE_KEY, idle_seconds
from fedflower.config import DEVICE_DATA, Config
from fedflower.data import Dataset, load_dataset
from fedflower.protocol.nodes import NodeQuery, NodeReport

_KEYS = ("partition-id", "num-partitions", "dataset", "state-dir")


def own_dataset(path: str, config: Config, image_size: int, server_has_test: bool) -> Dataset:
    """A device's own data. It holds out a share only when the devices do the evaluating."""
    test_share = 0.0 if server_has_test else config.test_share
    own = config.replace(dataset=path, image_size=image_size, test_share=test_share, partition="iid")
    return load_dataset(own, is_part=True)


def state_folder(node_config: UserConfig, run_id: str) -> Path:
    default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "fedflower"
    return Path(str(node_config.get("state-dir", default))).expanduser() / Path(run_id).name


def describe(node_config: UserConfig, query: NodeQuery) -> NodeReport:
    import torch

    name = str(node_config.get("device-name", ""))
    report = NodeReport(version=fedflower.__version__, name=name, has_cuda=torch.cuda.is_available())
    try:
        report.partition_id = _partition_id(node_config)
        if idle_seconds(node_config) is None:
            raise InputError(f"Its --node-config needs seconds from 0 as {IDLE_KEY}; it has {node_config[IDLE_KEY]!r}.")
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            _describe_simulation(report, node_config, query)
        config = Config.parse(query.settings)
        if path := node_config.get("dataset"):
            dataset = own_dataset(str(path), config, query.image_size, query.server_has_test)
            report.own_classes, report.own_fingerprint = dataset.classes, dataset.fingerprint
            report.own_notes = dataset.notes
        elif config.dataset == DEVICE_DATA:
            raise InputError(f"dataset = {DEVICE_DATA}, but its --node-config names no dataset.")
    except InputError as error:
        report.problem = str(error)
    return report


def _partition_id(node_config: UserConfig) -> int:
    for key in node_config:
        # Other keys may belong to other apps, but a near miss would quietly train on the wrong data.
        if key not in _KEYS and (hint := did_you_mean(key, _KEYS)):
            raise InputError(f"Its --node-config has the unknown key {key!r}.{hint}")
    value = node_config.get("partition-id")
    if not str(value).isdecimal():
        raise InputError(f"Its --node-config needs partition-id, a whole number from 0; it has {value!r}.")
    return int(str(value))


def _describe_simulation(report: NodeReport, node_config: UserConfig, query: NodeQuery) -> None:
    import ray

    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    needs = ray.get_runtime_context().get_assigned_resources()
    fits = (min(int(has.get(kind, 0) / need + 1e-6) for kind, need in needs.items()) for has in machines)
    report.workers = max(1, sum(fits)) if needs else 1
    report.simulated_nodes = int(node_config["num-partitions"])
    # Any worker may get any message, so what this one sees holds only where there is one machine.
    report.shares_disk = len(machines) == 1 and os.path.exists(query.shared_file)
    report.gpu_ids = tuple(map(str, ray.get_gpu_ids()))
    report.cluster_gpus = sum(has.get("GPU", 0) for has in machines)
