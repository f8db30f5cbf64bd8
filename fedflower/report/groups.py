"""Runs that differ only in their seed, labelled by what sets them apart from the other groups."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from fedflower.base.errors import InputError
from fedflower.base.named_values import as_text, named_values, option_name
from fedflower.config import FIELDS, KEYS, Config, keys_where
from fedflower.config.options import key_of
from fedflower.experiment.graphs import topology_of
from fedflower.report.checks import check_distinct_seeds
from fedflower.report.digest import Digest, has_diverged
from fedflower.report.method_names import NAMED_BY_METHOD as NAMED_BY_METHOD
from fedflower.report.method_names import MethodName, method_name, short
from fedflower.report.settings import MODE_KEYS, Settings, settings_of
from fedflower.report.spread import Spread
from fedflower.report.study_facts import StudyFacts
from fedflower.runs.reader import Run
from fedflower.runs.scores import TestScores
from fedflower.strategies import STRATEGIES, Traits
from fedflower.topologies import KINDS, Topology

METHOD, ARM = "method", "arm"
_WORDING = {"num-clients": "{} clients", "num-server-rounds": "{} rounds", "model": "{}", "fault": "{}"}
# Methods are tuned one by one, so these keys often differ between them. A table gives what the labels leave out.
_TUNED_KEYS = ("normalization", *keys_where(lambda key: key.owner in ("optimizer", "rule", "strategy", "exchange")))

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Group:
    runs: tuple[Digest, ...]
    settings: Settings
    """Without what was tuned, which belongs to the method and sets no two groups apart."""
    traits: dict[str, str]
    """The parts of the label: the method first, then each setting that varies between the groups."""
    method: MethodName = field(default_factory=lambda: MethodName(""))
    arm: str = ""
    """The name that a sweep gave it, which then stands for the method."""
    tuned: Settings = field(default_factory=dict)
    diverged: tuple[Digest, ...] = ()
    """They are among `runs`, and count with the score of a random guess."""

    @cached_property
    def completed(self) -> list[Digest]:
        return [run for run in self.runs if run not in self.diverged]

    @cached_property
    def all_settings(self) -> Settings:
        return _settings(self.runs[0])

    @property
    def chance(self) -> float:
        return 1 / len(self.runs[0].info["classes"])

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def mode(self) -> Traits:
        return self.runs[0].traits

    @property
    def has_learned(self) -> bool:
        """Whether any seed did better than always guessing the commonest class."""
        if not self.selects:
            return any(run.has_learned for run in self.completed)
        return any(run.accuracy(run.metric)["selected"] > (run.majority or -1) + 1e-9 for run in self.completed)

    @property
    def label(self) -> str:
        return self.describe()

    @property
    def mode_label(self) -> str:
        return self.describe_only({METHOD, *MODE_KEYS})

    @cached_property
    def task(self) -> Settings:
        """The settings other than how the models meet."""
        return {key: value for key, value in self.settings.items() if key not in MODE_KEYS}

    @cached_property
    def topology(self) -> Topology | None:
        return stored_topology(self.runs[0])

    def describe(self, without: Collection[str] = ()) -> str:
        return ", ".join(text for key, text in self.traits.items() if key not in without)

    def describe_only(self, keys: Collection[str]) -> str:
        return self.describe(without=set(self.traits) - set(keys))

    def task_label(self, without: Collection[str] = ()) -> str:
        return self.describe(without={METHOD, *MODE_KEYS, *without})

    def has_task_of(self, other: "Group") -> bool:
        """Whether the labels agree in all that both name beside the method."""
        return all(text == other.traits.get(key, text) for key, text in self.traits.items() if key not in (METHOD, ARM))

    def accuracy(self, which: str = "final", metric: str = "test_accuracy") -> Spread | None:
        values = tuple(self.by_seed(metric, which).values())
        return Spread(values) if values else None

    def by_seed(self, metric: str = "", which: str = "") -> dict[int, float]:
        """By default, the score of the model that stands for each run."""
        metric, which = metric or self.metric, which or ("selected" if self.selects else "final")
        found = {run.config.seed: scores[which] for run in self.completed if which in (scores := run.accuracy(metric))}
        is_scored = found or (not self.completed and metric in ("test_accuracy", "balanced_accuracy"))
        if is_scored and not metric.endswith("loss"):
            found |= {run.config.seed: self.chance for run in self.diverged}
        return dict(sorted(found.items()))

    @cached_property
    def metric(self) -> str:
        """The field that verdicts go by. Runs that are compared share their test images, and so agree on it."""
        is_known = all(run.accuracy("balanced_accuracy") for run in self.completed)
        is_imbalanced = any(run.metric == "balanced_accuracy" for run in self.runs)
        return "balanced_accuracy" if is_known and is_imbalanced else "test_accuracy"

    @cached_property
    def selects(self) -> bool:
        """Validation images chose each run's model, which then stands for the run."""
        return bool(self.completed) and all("selected" in run.accuracy() for run in self.completed)

    def score(self, metric: str = "") -> Spread | None:
        """The score of the model that stands for each run. Tables, figures and verdicts all give this one."""
        return self.accuracy("", metric or self.metric)

    @property
    def has_test_scores(self) -> bool:
        return not self.diverged and all(run.class_shares for run in self.runs)

    @cached_property
    def test_scores(self) -> list[TestScores]:
        """Those models' scores, class by class and site by site. They are empty unless every run has them."""
        if not self.has_test_scores:
            return []
        found = [scores for run in self.runs if (scores := run.scores("best" if self.selects else "final"))]
        return found if len(found) == len(self.runs) else []

    def total(self, metric: str) -> float:
        """The sum over a run's rounds, as a mean over the seeds that did not diverge."""
        return sum(float(np.nansum(run.column(metric))) for run in self.completed) / max(1, len(self.completed))

    def per_round(self, metric: str) -> float:
        return self.total(metric) * len(self.completed) / max(1, sum(run.rounds_done for run in self.completed))

    @property
    def busiest_node(self) -> float:
        return max(self.per_round("bytes_server"), self.per_round("bytes_busiest_client"))


def stored_topology(run: Run) -> Topology | None:
    """The graph as the run folder holds it. A report opens no graph file, and runs no user's code."""
    config = run.config
    if not run.traits.uses_graph or not (config.topology_data or config.topology in KINDS):
        return None
    try:
        return topology_of(config)
    except InputError:
        return None


def bucket(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The items with equal keys together, in order of first appearance."""
    buckets = defaultdict(list)
    for item in items:
        buckets[key(item)].append(item)
    return list(buckets.values())


def group_runs(runs: Sequence[Run], facts: StudyFacts | None = None) -> list[Group]:
    facts = facts or StudyFacts.about(runs)
    digests = sorted(map(Digest.of, runs), key=lambda run: run.config.seed)
    repeats = bucket(digests, lambda run: tuple(settings_of(run.config, run.traits).items()))
    whole = [_settings(same[0]) for same in repeats]
    some_sample = any(s.get("clients-per-round", s["num-clients"]) != s["num-clients"] for s in whole)
    unlabelled = []
    for settings, same in zip(whole, repeats, strict=True):
        tuned = tuning.chosen if (tuning := facts.tuning_of.get(same[0].path)) else {}
        method, arm = method_name(same[0], settings, some_sample), facts.arm_names.get(same[0].path, "")
        diverged = tuple(filter(has_diverged, same)) if len(runs) > 1 else ()
        unlabelled.append(Group(tuple(same), _untuned(settings, tuned), {}, method, arm, tuned, diverged))
    unlabelled.sort(key=lambda group: _order(group.settings, group.mode))
    every = [group.settings for group in unlabelled]
    varying = varying_keys(every)
    within_methods = _varying_within(unlabelled, lambda group: (group.settings["model"], group.arm or group.method))
    within_arms = _varying_within([group for group in unlabelled if group.arm], lambda group: group.arm)
    axes = task_axes(unlabelled)
    # Names that each stand for several methods are names of tasks.
    names_methods = all(len({group.method for group in same}) == 1 for same in bucket(unlabelled, lambda g: g.arm or g))
    groups, labels = [], Counter[tuple[str, ...]]()
    for group in unlabelled:
        check_distinct_seeds(group.runs)
        if not group.arm:
            traits = {METHOD: str(group.method)}
            shown = (set(varying) - set(_TUNED_KEYS) | within_methods) - group.method.covered
        elif names_methods:
            traits, shown = {METHOD: group.arm}, (within_arms | axes) - {"topology-data"}
        else:
            traits = {METHOD: str(group.method), ARM: group.arm}
            shown = _varying_within(unlabelled, lambda g: (g.arm, g.method)) - group.method.covered
        for key in (key for key in varying if key in shown and key in group.settings):
            if key != "local-steps" or group.settings[key]:
                traits[key] = _WORDING.get(key, key + " {}").format(short(group.settings[key]))
        labels[label := tuple(traits.values())] += 1
        if labels[label] > 1:  # two files of one name
            traits[METHOD] += f" ({labels[label]})"
        groups.append(replace(group, traits=traits))
    return groups


def task_axes(groups: Sequence[Group]) -> set[str]:
    """The keys of the task that vary within an arm or a method, and so are not what sets one apart."""
    return _varying_within(groups, lambda group: group.arm or group.method) - set(_TUNED_KEYS) - MODE_KEYS


def varying_keys(every: Sequence[Settings]) -> list[str]:
    return [key for key in FIELDS if len({settings[key] for settings in every if key in settings}) > 1]


def _varying_within(groups: Sequence[Group], kind: Callable[[Group], Hashable]) -> set[str]:
    return {key for same in bucket(groups, kind) for key in varying_keys([group.settings for group in same])}


def _settings(run: Digest) -> Settings:
    settings = settings_of(run.config, run.traits)
    is_own_choice = "clients-per-round" in settings and run.config.strategy not in STRATEGIES
    if is_own_choice and len(run.clients_asked) == 1:
        settings["clients-per-round"] = min(run.clients_asked)
    return settings


def _untuned(settings: Settings, tuned: Collection[str]) -> Settings:
    settings = {key: value for key, value in settings.items() if key not in tuned}
    for name in tuned:
        if (key := key_of(name)) in settings:
            options = named_values(key, str(settings[key]))
            options.pop(option_name(name.partition(".")[2]), None)
            settings[key] = as_text(options)
    return settings


def _order(settings: Settings, mode: Traits) -> tuple[Any, ...]:
    """Groups go by task, then gossip from sparse to dense, then the rest by their clients per round."""
    ranks = [(key, bool(KEYS[key].plugin) and value != KEYS[key].default, value) for key, value in settings.items()]
    topology = settings.get("topology")
    return (
        [rank for rank in ranks if rank[0] not in MODE_KEYS],
        (not mode.uses_graph, not mode.is_centralized, ":" in str(settings["strategy"]), str(settings["strategy"])),
        KINDS.index(str(topology)) if topology in KINDS else len(KINDS),
        [rank for rank in ranks if rank[0] in MODE_KEYS],
    )
