"""The names that methods have in papers."""

from dataclasses import dataclass
from pathlib import Path, PurePath

from fedflower.config import KEYS, Scalar
from fedflower.report.settings import Settings, show_setting
from fedflower.runs.reader import STUDY_FILE, Run
from fedflower.strategies import AGGREGATORS, CODECS, SERVER_OPTIMIZERS, STRATEGIES, FedAvg, Gossip

_RULES = {
    "fedprox": "FedProx", "moon": "MOON", "fedala": "FedALA", "sam": "FedSAM", "ditto": "Ditto", "fedbn": "FedBN",
    "fedbabu": "FedBABU",
}  # fmt: skip
_PARTS: dict[str, dict[str, str]] = {
    "server-optimizer": {name: kind.label for name, kind in SERVER_OPTIMIZERS.items()},
    "local-rule": _RULES,
    "aggregator": {name: kind.label for name, kind in AGGREGATORS.items()},
    "compression": {name: kind.label for name, kind in CODECS.items()},
}
NAMED_BY_METHOD = frozenset({"strategy", "clients-per-round", "topology", "topology-data", *_PARTS})


@dataclass(frozen=True)
class MethodName:
    """ "FedAdam-10 + median" has the family FedAdam, the reach "-10" and one addition."""

    family: str
    reach: str = ""
    additions: tuple[str, ...] = ()
    covered: frozenset[str] = NAMED_BY_METHOD
    """The keys that need no mention beside it."""

    def __str__(self) -> str:
        return " + ".join([self.family + self.reach, *self.additions])

    @property
    def at_any_reach(self) -> str:
        return " + ".join([self.family, *self.additions])

    @property
    def is_plain(self) -> bool:
        return self.family in (FedAvg.label, Gossip.label) and not self.additions


def method_name(run: Run, settings: Settings, names_count: bool) -> MethodName:
    """Only built-in classes are asked, since a report runs none of the user's code."""
    kind = STRATEGIES.get(run.config.strategy)
    family, covered = kind.usual_name(settings) if kind else (run.traits.label, ())
    if family == FedAvg.label and run.config.local_rule in _RULES:
        family, covered = _RULES[run.config.local_rule], ("local-rule",)
    additions = [
        names.get(str(value)) or str(value).rpartition(":")[2]
        for key, names in _PARTS.items()
        if key not in covered and (value := settings.get(key, KEYS[key].default)) != KEYS[key].default
    ]
    reach = f" {short(settings['topology'])}" if "topology" in settings else ""
    reach += f"-{settings['clients-per-round']}" if names_count and "clients-per-round" in settings else ""
    return MethodName(family, reach, tuple(additions), NAMED_BY_METHOD | set(covered))


def study_file(run: Run) -> Path | None:
    file = run.path.parent.parent / STUDY_FILE
    return file if file.is_file() else None


def short(value: Scalar) -> str:
    text = show_setting(value)
    return PurePath(text).name if PurePath(text).is_absolute() else text or "none"
