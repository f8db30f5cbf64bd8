"""The one typed run config."""

from fedflower.config.schema import (
    DEVICE_DATA,
    FIELDS,
    MAX_CLIENTS,
    MAX_ROUNDS,
    OPERATIONAL_KEYS,
    Config,
    Scalar,
    canonical_key,
    choices,
    kebab,
    parse_ranges,
)

__all__ = [
    "DEVICE_DATA",
    "FIELDS",
    "MAX_CLIENTS",
    "MAX_ROUNDS",
    "OPERATIONAL_KEYS",
    "Config",
    "Scalar",
    "canonical_key",
    "choices",
    "kebab",
    "parse_ranges",
]
