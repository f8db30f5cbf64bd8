"""Local rules: how a client trains. Each works under every strategy."""

from fedflower.base.errors import InputError, did_you_mean
from fedflower.base.plugins import load_object
from fedflower.config import Config
from fedflower.rules.base import LocalRule
from fedflower.rules.ditto import Ditto
from fedflower.rules.fedala import FedAla
from fedflower.rules.fedbabu import FedBabu
from fedflower.rules.fedbn import FedBn
from fedflower.rules.fedprox import FedProx
from fedflower.rules.moon import Moon
from fedflower.rules.sam import Sam
from fedflower.strategies import Parts, Traits
from fedflower.strategies.hooks import check_hooks
from fedflower.strategies.options import options_of
from fedflower.strategies.part import for_run

__all__ = ["RULES", "LocalRule", "rule_class", "rule_of"]

RULES: dict[str, type[LocalRule]] = {
    "plain": LocalRule,
    "fedprox": FedProx,
    "moon": Moon,
    "fedala": FedAla,
    "sam": Sam,
    "ditto": Ditto,
    "fedbn": FedBn,
    "fedbabu": FedBabu,
}


def rule_class(name: str) -> type[LocalRule]:
    """A built-in rule, or a user's own as `module:Class`, which every worker and device can then import."""
    if name in RULES:
        return RULES[name]
    if ":" not in name:
        raise InputError(
            f"Unknown local-rule {name!r}.{did_you_mean(name, RULES)} Use {', '.join(RULES)} or module:Class."
        )
    return _checked(load_object(name, "local-rule"), f"local-rule = {name!r}")


def rule_of(config: Config, traits: Traits | None = None) -> type[LocalRule]:
    """The run's rule, with its options. A node brings the `traits`, since it may lack the strategy's code."""
    if not (traits or config.traits).has_own_rule:
        rule = rule_class(config.local_rule)
        return for_run(rule, options=options_of(rule, "rule-options", config.rule_options))
    strategy = Parts(config).strategy
    if RULES.get(config.local_rule) is not LocalRule:
        raise InputError(f"{strategy.label} brings a local rule of its own. Leave out local-rule.")
    return for_run(_checked(strategy.local_rule, f"{strategy.label}.local_rule"), options=strategy.options)


def _checked(rule: object, name: str) -> type[LocalRule]:
    if not (isinstance(rule, type) and issubclass(rule, LocalRule)):
        raise InputError(f"{name} must be a subclass of fedflower.rules.LocalRule.")
    check_hooks(rule)
    return rule
