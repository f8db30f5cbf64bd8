"""The named options of users' classes, which are typed as `KEY.NAME` or as a table, and stored as the key's text."""

from collections.abc import Mapping
from typing import Any

from fedflower.base.errors import InputError
from fedflower.base.named_values import as_text, named_values, option_name
from fedflower.config.catalogue import canonical_key, keys_where

_OPTION_KEYS = keys_where(lambda key: key.name.endswith("-options"))


def key_of(name: str) -> str:
    """The config key that a setting changes: `strategy-options` for `strategy-options.alpha`."""
    key = name.partition(".")[0]
    return key if key in _OPTION_KEYS else name


def dotted(key: str, value: Any) -> dict[str, Any]:
    """A table of options as one setting for each. Any other setting stays as it is."""
    if key in _OPTION_KEYS and isinstance(value, Mapping):
        return {canonical_key(f"{key}.{name}"): each for name, each in value.items()}
    return {key: value}


def folded(settings: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with each named option in its key's text. `before` has the text that it is added to."""
    values: dict[str, Any] = {}
    for name, value in (item for setting in settings.items() for item in dotted(*setting).items()):
        if (key := key_of(name)) == name:
            values[name] = value
            continue
        if not isinstance(value, bool | int | float | str) or "," in str(value):
            raise InputError(f"{name} = {value!r} must be one number, boolean or text, without a comma.")
        earlier = named_values(key, str(values.get(key, before.get(key, ""))))
        values[key] = as_text(earlier | {option_name(name.partition(".")[2]): value})
    return values
