"""A node's own settings and surroundings."""

import os

from flwr.app import UserConfig

import fedflower
from fedflower.base.errors import InputError, did_you_mean
from fedflower.base.plugins import check_allowed
from fedflower.client.causes import TellableError, cause_of, is_simulated, log
from fedflower.client.device_budget import NODE_KEYS, DeviceBudget
from fedflower.client.frozen_weights import kept_checksums
from fedflower.client.membership import PEER_KEYS, identity_of
from fedflower.client.own_images import OwnImages, own_images, told_notes
from fedflower.client.site_rules import LEAST_IMAGES, least_images
from fedflower.client.state import close_state, state_folder
from fedflower.client.warm import IDLE_KEY, idle_seconds
from fedflower.config import DEVICE_DATA, Config
from fedflower.data import relabel
from fedflower.protocol.nodes import NodeQuery, NodeReport

_KEYS = ("partition-id", "num-partitions", "device-name", "dataset", "state-dir", LEAST_IMAGES, *NODE_KEYS, *PEER_KEYS)


def device_budget(node_config: UserConfig) -> DeviceBudget | None:
    """A simulated node has no budget."""
    return None if is_simulated() else DeviceBudget.of(node_config, state_folder(node_config))


def describe(node_config: UserConfig, query: NodeQuery) -> NodeReport:
    from fedflower.training.device import has_gpu, why_no_gpu

    name = str(node_config.get("device-name", ""))
    report = NodeReport(version=fedflower.__version__, name=name, has_cuda=has_gpu())
    try:
        report.partition_id = _partition_id(node_config)
        if idle_seconds(node_config) is None:
            raise TellableError(f"Its --node-config needs seconds from 0 as {IDLE_KEY}.")
        if is_simulated():
            _describe_simulation(report, node_config, query)
        config = _settings(query)
        for spec in query.plugins:
            check_allowed(spec)
        if config.device != "cpu" and (gpu_problem := why_no_gpu()):
            report.gpu_problem = gpu_problem
            if not is_simulated():
                log(gpu_problem)
        if budget := device_budget(node_config):
            close_state(node_config)
            budget.check_run(config)
            report.frozen_checksums = kept_checksums(node_config)
            report.card = identity.card if (identity := identity_of(node_config)) else None
        if node_config.get("dataset"):
            _describe_own_images(report, node_config, config, query, budget)
        elif config.dataset == DEVICE_DATA:
            raise TellableError(f"dataset = {DEVICE_DATA}, but its --node-config names no dataset.")
    except InputError as error:
        cause = str(error) if is_simulated() else cause_of(error)
        report.problem = cause[:1].upper() + cause[1:] if cause.startswith(("it", "the ", "a ")) else cause
    return report


def _settings(query: NodeQuery) -> Config:
    try:
        return Config.parse(query.settings)
    except InputError as error:
        raise TellableError(str(error)) from None  # it speaks only of what the server sent


def _describe_own_images(
    report: NodeReport, node_config: UserConfig, config: Config, query: NodeQuery, budget: DeviceBudget | None
) -> None:
    own = own_images(node_config, config, query, query.fingerprints)
    report.own_fingerprint = own.fingerprint
    report.own_notes = _small_classes_note(own, node_config)
    if config.dp_level == "none":
        report.own_classes, report.own_notes = own.dataset.classes, told_notes(own.dataset) + report.own_notes
        return
    relabel(own.dataset, query.classes)  # it tells no class, so it has to check them itself
    if budget and query.count_for is not None:
        images, epsilon = len(own.rows.train), query.count_epsilon
        report.own_count = budget.count(query.run_id, query.count_for, images, epsilon) if epsilon else images


def _small_classes_note(own: OwnImages, node_config: UserConfig) -> tuple[str, ...]:
    if (least := least_images(node_config)) == 1:
        return ()
    from fedflower.client.site_demands import without_small_classes

    if not len(without_small_classes(own.dataset, own.rows._replace(test=None), own.config, node_config)[1].train):
        raise TellableError(f"Its policy demands {least} images behind any statistic, and no class there has as many.")
    return (f"Its policy leaves out any class with fewer than {least} training, validation or test images there.",)


def _partition_id(node_config: UserConfig) -> int:
    for key in node_config:
        # Other keys may belong to other apps, but a near miss would quietly train on the wrong data.
        if key not in _KEYS and (hint := did_you_mean(key, _KEYS)):
            raise TellableError(f"Its --node-config has the unknown key {key!r}.{hint}")
    value = node_config.get("partition-id")
    if not str(value).isdecimal():
        raise TellableError("Its --node-config needs partition-id, a whole number from 0.")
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
