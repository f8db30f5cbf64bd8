"""The user's classes in a config: what each extends, and which of its hooks a run has called."""

from collections.abc import Iterable
from pathlib import Path

from fedflower.base.plugins import is_plugin, load_object
from fedflower.config import KEYS, Config, keys_where
from fedflower.strategies import Parts
from fedflower.strategies.hooks import built_in_base, overridden_hooks

_PART_KEYS = keys_where(lambda key: key.plugin == "class")


def built_in_bases(config: Config) -> dict[str, str]:
    """For each key that names a class of the user's, the value that names the built-in class that it extends."""
    from fedflower.rules import RULES

    rule_names, bases = {rule: name for name, rule in RULES.items()}, {}
    for key, spec in config.to_dict().items():
        if key in _PART_KEYS and is_plugin(str(spec)):
            base = built_in_base(load_object(str(spec), key))
            bases[key] = rule_names.get(base) or getattr(base, "name", "") or KEYS[key].default
    return bases


def uncalled_hooks(configs: Iterable[Config], hook_log: Path) -> list[str]:
    """The overridden hooks that have left no trace in `hook_log`, as `Class.hook`."""
    from fedflower.rules import rule_of

    classes = (kind for config in configs for kind in (*Parts(config).classes, Parts(config).turn, rule_of(config)))
    # Each class stands for one run, and extends the user's.
    hooks = {f"{kind.__name__}.{name}" for kind in classes for name in overridden_hooks(kind.__bases__[0])}
    return sorted(hook for hook in hooks if not (hook_log / hook).exists())
