"""A node's own settings and surroundings."""

import hmac
import os
import secrets
import sys
from pathlib import Path

import numpy as np
from flwr.app import UserConfig

import fedflower
from fedflower.base.errors import InputError, did_you_mean
from fedflower.client.warm import IDLE_KEY, idle_seconds
from fedflower.config import DEVICE_DATA, Config
from fedflower.data import Dataset, load_dataset
from fedflower.data.validation import hold_out
from fedflower.privacy.device_budget import NODE_KEYS, DeviceBudget
from fedflower.privacy.refusals import check_scaling
from fedflower.protocol.nodes import NodeQuery, NodeReport
from fedflower.runs.atomic import write_bytes

_KEYS = ("partition-id", "num-partitions", "dataset", "state-dir", *NODE_KEYS)


def own_dataset(path: str, config: Config, image_size: int, server_has_test: bool) -> Dataset:
    """A device's own data. It holds out a share only when the devices do the evaluating."""
    test_share = 0.0 if server_has_test else config.test_share
    own = config.replace(dataset=path, image_size=image_size, test_share=test_share, partition="iid")
    dataset = load_dataset(own, is_part=True)
    check_scaling(config, dataset)
    return dataset


def own_split(dataset: Dataset, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """A device's training rows, and its validation rows."""
    (rows,), held_out = hold_out(config, dataset.train.labels, [np.arange(len(dataset.train))])
    return rows, held_out[0] if held_out else np.arange(0)


def told_fingerprint(dataset: Dataset, config: Config, node_config: UserConfig) -> str:
    """A plain hash lets the server test a guess about the images, so a private run's takes a key that stays here."""
    if config.dp_level == "none":
        return dataset.fingerprint
    if not (file := state_folder(node_config, "fingerprint-key")).exists():
        write_bytes(file, secrets.token_bytes(32))
    return hmac.new(file.read_bytes(), dataset.fingerprint.encode(), "sha256").hexdigest()[:32]


def device_budget(node_config: UserConfig) -> DeviceBudget | None:
    """None on a simulated node."""
    return None if _is_simulated() else DeviceBudget.of(node_config, state_folder(node_config, ""))


def _is_simulated() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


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
        if _is_simulated():
            _describe_simulation(report, node_config, query)
        config = Config.parse(query.settings)
        if budget := device_budget(node_config):
            budget.check_run(config)
        if path := node_config.get("dataset"):
            dataset = own_dataset(str(path), config, query.image_size, query.server_has_test)
            report.own_classes, report.own_fingerprint = dataset.classes, told_fingerprint(dataset, config, node_config)
            if config.dp_level == "none":  # they name files and count rows
                report.own_notes = dataset.notes
            if config.dp_level == "image":
                report.own_images = len(own_split(dataset, config)[0])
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
