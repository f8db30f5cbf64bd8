"""What a message may ask of a device. The server may send anything, so each check is made here, before the trainer."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from flwr.app import ConfigRecord, MessageType, RecordDict, UserConfig

from fedflower.base.errors import InputError
from fedflower.base.plugins import is_plugin
from fedflower.base.text import counted, printable
from fedflower.blind.methods import obstacle
from fedflower.client.approved_code import Sources, digest_of
from fedflower.client.causes import TellableError
from fedflower.client.site_rules import least_images
from fedflower.config import DEVICE_DATA, KEYS, Config, Scalar
from fedflower.config.keys.data import NONE
from fedflower.fleet.policy import Policy
from fedflower.protocol.messages import COUNT, NOISE, STATE, TASK, Job, settings_for_nodes
from fedflower.protocol.nodes import MAY_STAY_ON_THE_SERVER, NodeQuery
from fedflower.runs.plugin_hashes import plugin_specs
from fedflower.site.bundle import Bundle

_ROUNDS = ("state-round", "checkpoint-round", "upcoming-checkpoint-round")
_INSTRUCTIONS = {*_ROUNDS, "fingerprint", "cohort-size", NOISE, COUNT}
_NO_SCORES = "its policy lets no score leave, since its budget does not cover them."
_ROWS = {"rows", "validation-rows"}


@dataclass(frozen=True)
class Request:
    """What a message says of its run."""

    run_id: str
    settings: dict[str, Scalar]
    config: Config
    plugins: tuple[str, ...]
    """Those that the device would import."""
    count_epsilon: float
    is_open: bool
    """Whether the run is known to show the server each update. A first query may leave that to be settled."""

    @classmethod
    def of(cls, kind: str, content: RecordDict) -> "Request":
        header = content.config_records.get("config", ConfigRecord())
        try:
            told: NodeQuery | Job
            if kind == MessageType.QUERY and list(header) == ["query"]:
                told = NodeQuery.model_validate_json(str(header["query"]))
                named, checksum = told.plugins, ""
            elif kind in (MessageType.TRAIN, MessageType.EVALUATE):
                told = Job.model_validate_json(str(header["job"]))
                named, checksum = tuple(told.plugin_hashes), told.frozen_checksum
            else:
                raise KeyError(kind)
        except (KeyError, ValueError):
            raise TellableError("it answers no such message.") from None
        try:
            config = Config.parse(told.settings)
        except InputError as error:
            raise TellableError(str(error)) from None  # it speaks only of what the server sent
        # Both become names of files.
        if not re.fullmatch("[0-9a-f]{32}", told.run_id) or not re.fullmatch("[0-9a-f]*", checksum):
            raise TellableError("the message has an id that fedflower never makes.")
        certain = (spec for key, spec in plugin_specs(config).items() if key not in MAY_STAY_ON_THE_SERVER)
        is_open = config.blind_server == "off" if isinstance(told, NodeQuery) else not told.is_blind
        if isinstance(told, Job) and (told.simulated_keys or (told.is_blind and kind == MessageType.TRAIN)):
            raise TellableError("it answers no such message in a hidden run.")
        plugins = tuple(dict.fromkeys([*certain, *named]))
        return cls(told.run_id, told.settings, config, plugins, told.count_epsilon, is_open)


def check_request(kind: str, request: Request, policy: Policy, node_config: UserConfig) -> None:
    config, values = request.config, request.config.to_dict()
    if kept_back := sorted(config.changes().keys() - settings_for_nodes(config).keys()):
        raise TellableError(f"it takes no {kept_back[0]} from a run.")
    if not is_plugin(config.model) and not re.fullmatch(r"[\w.-]+", config.model):
        raise TellableError(f"it fetches no model, so it refuses {_named('model', config.model)}.")
    _check_paths(config, policy, str(node_config.get("dataset", "")))
    for key in (key for key in KEYS if key.endswith("-column")):
        columns = (column.strip() for column in str(values[key]).split(","))
        if values[key] not in ("", NONE, *policy.columns) and not set(columns) <= set(policy.columns):
            raise TellableError(f"its policy's `columns` do not allow {_named(key, values[key])}.")
    if not 0 <= request.count_epsilon < math.inf:
        raise TellableError("the run's price for a count is not a number from 0.")
    if policy.dp_epsilon and config.dp_level == "image" and not request.count_epsilon:
        raise TellableError("its policy's budget allows no run that hears its exact number of images.")
    if not policy.dp_scores and (config.dataset == DEVICE_DATA or config.validation_share or config.eval_clients):
        raise TellableError(f"{_NO_SCORES} Give the server a dataset, and leave out validation-share and eval-clients.")
    if config.num_clients < policy.least_sites:
        raise TellableError(
            f"its policy demands at least {counted(policy.least_sites, 'site')}, and the run has {config.num_clients}."
        )
    if policy.blind_server and ((cause := obstacle(config)) or request.is_open):
        cause = cause or "blind-server is off, or the fleet lacks keys or their roster"
        raise TellableError(f"its policy demands a server that cannot read its update, and {cause}.")
    least = least_images(node_config)
    has_plain_batches = config.dp_level != "image" and (kind == MessageType.TRAIN or not config.is_ridge)
    for key in ("personalised-samples", *["batch-size"] * has_plain_batches):
        if int(values[key]) < least:
            raise TellableError(f"its policy demands {least} images behind any statistic. Raise {key} to that.")


def check_records(kind: str, content: RecordDict, policy: Policy, node_config: UserConfig) -> None:
    """A simulated node takes paths and client state from its messages, and may be dealt any rows."""
    if kind == MessageType.QUERY:
        return
    header, task = content.config_records["config"], content.config_records.get(TASK, ConfigRecord())
    clients = header.get("clients")
    numbers = [header.get("server-round"), *(task.get(key, 0) for key in (*_ROUNDS, COUNT))]
    if not isinstance(clients, list) or len(clients) != 1:
        raise TellableError("it answers for one client only.")
    noise = task.get(NOISE, 0.0)
    is_sound = isinstance(noise, int | float) and 0 <= noise < math.inf  # NaN would pass any limit
    if not is_sound or any(type(each) is not int or each < 0 for each in numbers + clients):
        raise TellableError("the message has a number that fedflower never sends.")
    if not policy.dp_scores and kind == MessageType.EVALUATE and "question" not in header:
        raise TellableError(_NO_SCORES)
    if STATE in content or any("path" in record for record in content.config_records.values()):
        raise TellableError("it neither hands out its state nor opens a file that a message names.")
    if unknown := sorted(task.keys() - _INSTRUCTIONS - (set() if node_config.get("dataset") else _ROWS)):
        raise TellableError(f"it takes no {printable(unknown[0][:100])} from a message.")


def unapproved(request: Request, bundle: Bundle, policy: Policy) -> dict[str, Sources]:
    """The plug-ins that the staff have yet to see, each with the files that came for it."""
    came = {spec: bundle.sources_of(spec) for spec in request.plugins}
    return {
        spec: sources
        for spec, sources in came.items()
        if spec not in policy.plugins or (sources and digest_of(sources) != policy.plugins[spec])
    }


def _check_paths(config: Config, policy: Policy, own_dataset: str) -> None:
    """No refusal tells whether a path exists."""
    roots, name = [_real(folder) for folder in policy.folders], config.dataset
    is_read = config.feature_skew and config.has_own_partition and not is_plugin(config.partition)
    if is_read and not any(map(_real(config.partition).is_relative_to, roots)):
        raise TellableError(f"its policy's `folders` do not allow {_named('partition', config.partition)}.")
    if own_dataset:  # the run's dataset is then the server's alone
        dataset = _real(own_dataset)
        roots.append(dataset if dataset.is_dir() else dataset.parent)
    elif name in ("digits", DEVICE_DATA) or (name in policy.downloads and not os.path.exists(name)):
        return
    elif not any(map((dataset := _real(name)).is_relative_to, roots)):
        raise TellableError(f"its policy's `folders` and `downloads` do not allow {_named('dataset', name)}.")
    if folder := os.path.expanduser(config.image_folder):
        # It starts from the table, which may lie anywhere in a folder.
        start = dataset if dataset.is_dir() else dataset.parent
        is_unclear = dataset.is_dir() and ".." in Path(folder).parts
        if is_unclear or not any(map(_real(start / folder).is_relative_to, roots)):
            raise TellableError(f"its policy's `folders` do not allow {_named('image-folder', config.image_folder)}.")


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _named(key: str, value: Scalar) -> str:
    return f"{key} = {printable(str(value)[:200])}"
