"""The hooks of the classes that users extend, so that a method in the wrong place is refused and not passed over."""

import difflib
import os
from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from fedflower.base.errors import InputError

HOOK_LOG = "FEDFLOWER_HOOK_LOG"
"""Where this variable names a folder, each user's hook that is called leaves a file there."""

_STRATEGY = ("further_parts", "select", "payload", "combine", "snapshot", "restore")
HOOKS = {
    "FedAvg": (*_STRATEGY, "reply_weight", "next_model"),
    "Gossip": (*_STRATEGY, "mixing_row"),
    "Turn": ("answer", "start", "correction", "finish"),
    "LocalRule": ("prepare", "loss", "gradients", "finish", "personalise", "trained_segments", "private_tensors",
                  "logged_metrics"),
    "Aggregator": ("combine", "aggregate"),
    "Codec": ("encode", "decode"),
    "ServerOptimizer": ("direction", "step"),
}  # fmt: skip
_HOW_TO_NAME = {
    "Turn": "a Turn, which the strategy names as `client_turn`",
    "LocalRule": "a LocalRule, which the key local-rule or a strategy's `local_rule` names",
}
_COMBINE = "Override `combine(server_round, updates)`, or only FedAvg's `reply_weight` or `next_model`."
_SELECT = "Override `select(server_round)` for who trains, and `further_parts(model)` for what else they get."
_EVALUATE = "The run evaluates by itself. `self.ask` puts a question of your own to clients."
_FLOWERS = {
    "aggregate_fit": _COMBINE, "aggregate_train": _COMBINE, "configure_fit": _SELECT, "configure_train": _SELECT,
    "configure_evaluate": _EVALUATE, "aggregate_evaluate": _EVALUATE, "evaluate": _EVALUATE,
    "initialize_parameters": "Set init-weights, or override `further_parts(model)`.",
    "start": f"For the model that a client trains from, put `start` in {_HOW_TO_NAME['Turn']}.",
}  # fmt: skip


def check_hooks(kind: type) -> None:
    """Refuse a user's method that looks like a hook, and that neither a run nor the class itself would call."""
    base, methods = built_in_base(kind), own_methods(kind)
    is_strategy = hasattr(base, "aggregate_train")
    for name in methods:
        if is_strategy and name in _FLOWERS and hasattr(base, name):
            raise InputError(f"{kind.__name__} overrides Flower's `{name}`, which the run needs. {_FLOWERS[name]}")
        is_helper = any(name in _names_in(other.__code__) for key, other in methods.items() if key != name)
        if not hasattr(base, name) and not is_helper and (advice := _advice(name, base, is_strategy)):
            raise InputError(f"{kind.__name__}.{name} would never be called. {advice}")


def logging_hooks(kind: type) -> dict[str, Callable[..., Any]]:
    """The user's hooks, made to leave their trace. There are none unless HOOK_LOG is set."""
    folder = os.environ.get(HOOK_LOG, "")
    names = overridden_hooks(kind) if folder else ()
    return {name: _logged(getattr(kind, name), Path(folder, f"{kind.__name__}.{name}")) for name in names}


def overridden_hooks(kind: type) -> list[str]:
    return [name for name in _hooks_of(built_in_base(kind)) if name in own_methods(kind)]


def built_in_base(kind: type) -> type:
    return next(parent for parent in kind.__mro__ if _is_built_in(parent))


def own_methods(kind: type) -> dict[str, FunctionType]:
    """The plain methods that the class has from the user's code."""
    owners = {name: parent for parent in reversed(kind.__mro__) for name in vars(parent)}
    own = {name: vars(owner)[name] for name, owner in owners.items() if not _is_built_in(owner)}
    return {name: member for name, member in own.items() if isinstance(member, FunctionType)}


def _is_built_in(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("fedflower", "flwr")


def _hooks_of(base: type) -> list[str]:
    families = {parent.__name__ for parent in base.__mro__}
    return list(next((hooks for family, hooks in HOOKS.items() if family in families), _STRATEGY))


def _advice(name: str, base: type, is_strategy: bool) -> str:
    own = ", ".join(_hooks_of(base))
    if is_strategy and name in _FLOWERS:
        return f"It is a hook of Flower's older strategies. {_FLOWERS[name]}"
    if homes := [_HOW_TO_NAME.get(family, family) for family, hooks in HOOKS.items() if name in hooks]:
        return f"It is a hook of {', and of '.join(homes)}. The hooks of {base.__name__} are {own}."
    close = not name.startswith("_") and difflib.get_close_matches(name, _hooks_of(base), 1, cutoff=0.88)
    return f"Did you mean `{close[0]}`?" if close else ""


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _logged(hook: Callable[..., Any], file: Path) -> Callable[..., Any]:
    @wraps(hook)
    def logged(*arguments: Any, **named: Any) -> Any:
        file.touch()
        return hook(*arguments, **named)

    return logged
