"""Runs that differ only in their seed, labelled by what sets them apart from the other groups."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any, TypeVar

from fedflower.base.errors import InputError
from fedflower.config import FIELDS, Config
from fedflower.experiment.graphs import topology_of
from fedflower.report.checks import check_distinct_seeds
from fedflower.report.settings import MODE_KEYS, Settings, settings_of, show_setting
from fedflower.report.spread import Spread
from fedflower.runs.reader import Run
from fedflower.topologies import KINDS, Topology

METHOD = "method"
NAMED_BY_METHOD = frozenset({"strategy", "clients-per-round", "topology", "topology-data"})
_STRATEGY_NAMES = {"gossip": "Gossip", "fedavg": "FedAvg", "cyclic": "Cyclic", "pfedla": "pFedLA"}
_WORDING = {"num-clients": "{} clients", "num-server-rounds": "{} rounds", "model": "{}", "local-rule": "{}"}
_OPTIMIZER_KEYS = ("optimizer", "learning-rate", "momentum", "weight-decay")

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Group:
    runs: tuple[Run, ...]
    settings: Settings
    traits: dict[str, str]
    """The parts of the label: the method first, then each setting that varies between the groups."""

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def label(self) -> str:
        return self.describe()

    @property
    def mode_label(self) -> str:
        return self.describe_only({METHOD, *MODE_KEYS})

    @property
    def task(self) -> Settings:
        """The settings other than how the models meet."""
        return {key: value for key, value in self.settings.items() if key not in MODE_KEYS}

    @cached_property
    def topology(self) -> Topology | None:
        """Only from what the run folder holds: a report opens no graph file, and runs no user's code."""
        config = self.config
        if config.strategy != "gossip" or not (config.topology_data or config.topology in KINDS):
            return None
        try:
            return topology_of(config)
        except InputError:
            return None

    def describe(self, without: Collection[str] = ()) -> str:
        return ", ".join(text for key, text in self.traits.items() if key not in without)

    def describe_only(self, keys: Collection[str]) -> str:
        return self.describe(without=set(self.traits) - set(keys))

    def task_label(self, without: Collection[str] = ()) -> str:
        return self.describe(without={METHOD, *MODE_KEYS, *without})

    def accuracy(self, which: str = "final", metric: str = "test_accuracy") -> Spread | None:
        values = tuple(scores[which] for run in self.runs if (scores := run.accuracy(metric)))
        return Spread(values) if values else None

    def total(self, metric: str) -> float:
        """The sum over a run's rounds, as a mean over the seeds."""
        return sum(sum(run.curve(metric).values()) for run in self.runs) / len(self.runs)

    def per_round(self, metric: str) -> float:
        return self.total(metric) / max(1, len(self.runs[0].metrics))


def bucket(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The items with equal keys together, in order of first appearance."""
    buckets = defaultdict(list)
    for item in items:
        buckets[key(item)].append(item)
    return list(buckets.values())


def group_runs(runs: Sequence[Run]) -> list[Group]:
    repeats = bucket(sorted(runs, key=lambda run: run.config.seed), lambda run: tuple(settings_of(run.config).items()))
    members = sorted(((settings_of(same[0].config), same) for same in repeats), key=lambda member: _order(member[0]))
    every = [settings for settings, _ in members]
    varying = [key for key in varying_keys(every) if not _follows_model(key, every)]
    some_sample = any(s.get("clients-per-round", s["num-clients"]) != s["num-clients"] for s in every)
    groups, labels = [], Counter[tuple[str, ...]]()
    for settings, same in members:
        check_distinct_seeds(same)
        traits = {METHOD: _method(settings, some_sample, names_rule="local-rule" not in varying)}
        for key in varying:
            if key in settings and key not in NAMED_BY_METHOD:
                traits[key] = _WORDING.get(key, key + " {}").format(_short(settings[key]))
        labels[label := tuple(traits.values())] += 1
        if labels[label] > 1:  # two files of one name
            traits[METHOD] += f" ({labels[label]})"
        groups.append(Group(tuple(same), settings, traits))
    return groups


def varying_keys(every: Sequence[Settings]) -> list[str]:
    return [key for key in FIELDS if len({settings[key] for settings in every if key in settings}) > 1]


def _follows_model(key: str, every: Sequence[Settings]) -> bool:
    """Where each model brings its own optimizer, the model's name stands for both, and keeps the label short."""
    same_models = bucket(every, lambda settings: settings["model"])
    return key in _OPTIMIZER_KEYS and not any(key in varying_keys(same) for same in same_models)


def _order(settings: Settings) -> tuple[Any, ...]:
    """By task, then gossip from sparse to dense, then the rest by their clients per round."""
    task = [(key, value != "plain", value) for key, value in settings.items() if key not in MODE_KEYS]
    topology = settings.get("topology")
    return (
        task,
        list(_STRATEGY_NAMES).index(str(settings["strategy"])),
        KINDS.index(str(topology)) if topology in KINDS else len(KINDS),
        [(key, value) for key, value in settings.items() if key in MODE_KEYS],
    )


def _method(settings: Settings, names_count: bool, names_rule: bool) -> str:
    name = _STRATEGY_NAMES[str(settings["strategy"])]
    if "topology" in settings:
        name += f" {_short(settings['topology'])}"
    if names_count and "clients-per-round" in settings:
        name += f"-{settings['clients-per-round']}"
    if names_rule and settings["local-rule"] != "plain":
        name += f" with {_short(settings['local-rule'])}"
    return name


def _short(value: Any) -> str:
    text = show_setting(value)
    return PurePath(text).name if PurePath(text).is_absolute() else text or '""'
