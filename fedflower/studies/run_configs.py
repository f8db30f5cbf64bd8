"""The config, the identity and the name of one run of a study."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedflower.base.errors import InputError
from fedflower.config import KEYS, Config, Role, canonical_key, keys_where
from fedflower.config.options import key_of
from fedflower.experiment.choices import settle
from fedflower.experiment.graphs import topology_of
from fedflower.runs.checkpoint import checksum
from fedflower.runs.plugin_hashes import plugin_specs
from fedflower.strategies import Traits
from fedflower.theory import matched_clients

SET_BY_THE_STUDY = keys_where(lambda key: key.role is Role.LAUNCH and key.name != "accept-changed-code")
_MATCHED = re.compile(r"(\d+)\s*x\s+(.+)", re.IGNORECASE)


def identity_of(config: Config, traits: Traits | None = None) -> str:
    """The same for all configs that train the same run."""
    return checksum(config.deciding_settings(traits))


def config_of(values: Mapping[str, Any], varied: Mapping[str, Any]) -> Config:
    """The settled config, without what the run would not read. An error names the run by what is `varied`."""
    try:
        return _resolved(values)
    except InputError as error:
        raise InputError(f"In the run with {', '.join(f'{k} = {v!r}' for k, v in varied.items())}: {error}") from None


def name_of(config: Config, varied: Iterable[str]) -> str:
    values, unread, parts = config.to_dict(), config.unread_keys(), []
    for key in dict.fromkeys(key_of(canonical_key(name)) for name in varied):
        if key not in unread and KEYS[key].role.changes_result and values[key] != "":
            parts.append(Path(str(values[key])).name if KEYS[key].names_itself else f"{key}-{values[key]}")
    return re.sub(r"[^\w.-]+", "-", "_".join(parts).lower(), flags=re.ASCII).strip(".-")[:150] or "run"


class DistinctRuns:
    """Configs that mean the same run get one name, and no two others share one."""

    def __init__(self) -> None:
        self.configs: dict[str, Config] = {}
        self._names: dict[str, str] = {}

    def add(self, config: Config, name: str) -> str:
        if (identity := identity_of(config)) not in self._names:
            self._names[identity] = f"{name}_{identity[:8]}" if name in self.configs else name
            self.configs[self._names[identity]] = config
        return self._names[identity]


def _resolved(values: Mapping[str, Any]) -> Config:
    values = {key: value for key, value in values.items() if key not in SET_BY_THE_STUDY}
    if matched := _MATCHED.fullmatch(str(values.get("clients-per-round")).strip()):
        graph = _settled({**values, "clients-per-round": 0, "topology": matched[2], "topology-data": ""})
        count = int(matched[1]) * matched_clients(topology_of(graph), graph.num_clients)
        values["clients-per-round"] = min(count, graph.num_clients)
    config = _settled(values)
    if plugin_specs(config):  # the user's code may read any key, though it has not said so
        has_server = "server-optimizer" not in config.unread_keys()
        return (
            config if has_server else config.replace(server_optimizer=Config().server_optimizer, server_learning_rate=0)
        )
    return config.replace(**{key: KEYS[key].default for key in config.unread_keys()})


def _settled(values: Mapping[str, Any]) -> Config:
    """Each run chooses for itself. One whose data cannot be read is refused later, while the others go ahead."""
    config = Config.parse(values)
    with suppress(InputError):
        return settle(config)
    return config
