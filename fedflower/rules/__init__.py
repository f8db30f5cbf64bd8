"""Local rules: how a client trains. Each works under every strategy."""

from fedflower.base.errors import InputError, did_you_mean
from fedflower.base.plugins import load_object
from fedflower.rules.base import LocalRule
from fedflower.rules.ditto import Ditto
from fedflower.rules.fedala import FedAla
from fedflower.rules.fedbabu import FedBabu
from fedflower.rules.fedbn import FedBn
from fedflower.rules.fedprox import FedProx
from fedflower.rules.moon import Moon
from fedflower.rules.sam import Sam

__all__ = ["RULES", "LocalRule", "rule_class"]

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
    rule = load_object(name, "local-rule")
    if not (isinstance(rule, type) and issubclass(rule, LocalRule)):
        raise InputError(f"local-rule = {name!r} must be a subclass of fedflower.rules.LocalRule.")
    return rule
