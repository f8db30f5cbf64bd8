"""The settings that decide a run's result, apart from its seed."""

from fedflower.config import Config, Role, Scalar, keys_where
from fedflower.strategies import Traits

Settings = dict[str, Scalar]

MODE_KEYS = frozenset(keys_where(lambda key: key.role is Role.METHOD))
"""How the models meet. Two runs that differ only in these did the same task by different means."""


def settings_of(config: Config, traits: Traits | None = None) -> Settings:
    return {key: value for key, value in config.deciding_settings(traits).items() if key != "seed"}


def show_setting(value: Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
