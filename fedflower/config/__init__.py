"""The one typed run config, and the keys that it is made of."""

from fedflower.config.catalogue import FIELDS, KEYS, OPERATIONAL_KEYS, Key, canonical_key, choices, kebab, keys_where
from fedflower.config.keys.data import DEVICE_DATA
from fedflower.config.keys.declaration import MAX_CLIENTS, MAX_ROUNDS, Role
from fedflower.config.schema import Config
from fedflower.config.values import Scalar, parse_ranges

__all__ = [
    "DEVICE_DATA",
    "FIELDS",
    "KEYS",
    "MAX_CLIENTS",
    "MAX_ROUNDS",
    "OPERATIONAL_KEYS",
    "Config",
    "Key",
    "Role",
    "Scalar",
    "canonical_key",
    "choices",
    "kebab",
    "keys_where",
    "parse_ranges",
]
