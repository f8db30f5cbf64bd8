"""Notice when the user's code has changed since a run was stored."""

from collections.abc import Callable

from fedflower.base.plugins import is_plugin, source_hash
from fedflower.config import KEYS, Config
from fedflower.runs.reader import Run


def plugin_specs(config: Config) -> dict[str, str]:
    """The plug-ins by key. A graph is left out, since the config stores what its function returned."""
    values = config.to_dict()
    named = {name: str(values[name]) for name, key in KEYS.items() if key.plugin and key.path != "operator"}
    return {name: spec for name, spec in named.items() if is_plugin(spec)}


def plugin_hashes(config: Config, hash_of: Callable[[str], str] = source_hash) -> dict[str, str]:
    return {spec: hash_of(spec) for spec in plugin_specs(config).values()}


def changed_plugins(run: Run, hash_of: Callable[[str], str] = source_hash) -> list[str]:
    """A run that stored no hashes has none that differ."""
    return [spec for spec, stored in run.info.get("plugins", {}).items() if hash_of(spec) != stored]
