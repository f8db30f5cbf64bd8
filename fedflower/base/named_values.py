"""Options as a config stores them: `alpha=0.1, warm_up=true`."""

from collections.abc import Mapping
from typing import Any

from fedflower.base.errors import InputError


def named_values(key: str, text: str, example: str = "alpha=0.1") -> dict[str, str]:
    """`key` and `example` are for the message."""
    values: dict[str, str] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        name, equals, value = item.partition("=")
        if not equals or not (name := option_name(name)).isidentifier():
            raise InputError(f"{key}: cannot read {item!r}. Write NAME=VALUE with commas between, such as {example}.")
        if name in values:
            raise InputError(f"{key} sets {name} twice. Keep one.")
        values[name] = value.strip()
    return values


def as_text(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(values.items()))


def option_name(typed: str) -> str:
    return typed.strip().lower().replace("-", "_")
