"""The reference of all keys, for a terminal and for the manual."""

import json

from fedflower.config.catalogue import FIELDS, KEYS, Key
from fedflower.config.keys.declaration import BY_STRATEGY
from fedflower.strategies import STRATEGIES

_SIGNS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def markdown_table() -> str:
    rows = (
        f"| `{key.name}` | `{json.dumps(key.default)}` | {_allowed(key)} | {key.help} | {key.role} | "
        f"{read_where(key)} |\n"
        for key in KEYS.values()
    )
    return "| Key | Default | Allowed | Meaning | Role | Read only where |\n|---|---|---|---|---|---|\n" + "".join(rows)


def commented_toml() -> str:
    lines = []
    for key in KEYS.values():
        allowed, when = _allowed(key), read_where(key)
        comment = key.help + (f" ({allowed})" if allowed else "") + (f". Read only where {when}" if when else "")
        lines.append(f"{f'{key.name} = {json.dumps(key.default)}':<36}# {comment}\n")
    return "".join(lines)


def _allowed(key: Key) -> str:
    limits = [
        f"{sign} {getattr(limit, name):,.10g}"
        for limit in FIELDS[key.name].metadata
        for name, sign in _SIGNS.items()
        if hasattr(limit, name)
    ]
    plugin = {"class": ["`module:Class`"], "function": ["`module:function`"], None: []}[key.plugin]
    numbers = "auto, or " * key.is_automatic + " and ".join(limits)
    return ", ".join([*key.choices, *(["a path"] if key.path else []), *plugin]) or numbers


def read_where(key: Key) -> str:
    if key.read is not BY_STRATEGY:
        return key.read.text
    return f"`strategy` is {' or '.join(name for name, kind in STRATEGIES.items() if kind.traits().reads(key))}"
