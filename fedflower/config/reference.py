"""The reference of all keys, for a terminal and for the manual."""

import json
import re
from collections.abc import Iterable

from fedflower.config.catalogue import FIELDS, KEYS, Key, canonical_key
from fedflower.config.hints import keys_meant
from fedflower.config.keys.declaration import BY_STRATEGY
from fedflower.strategies import STRATEGIES

_SIGNS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def keys_about(word: str) -> list[Key]:
    """The keys that the word is another name for, and those that have it in their name, values or meaning."""
    word = canonical_key(word)
    texts = {name: canonical_key(" ".join([name, key.owner, key.help, *key.choices])) for name, key in KEYS.items()}
    found = [*keys_meant(word), *(name for name, text in texts.items() if re.search(rf"\b{re.escape(word)}", text))]
    return [KEYS[name] for name in dict.fromkeys(found)]


def markdown_table(keys: Iterable[Key] = KEYS.values()) -> str:
    rows = (
        f"| `{key.name}` | `{json.dumps(key.default)}` | {_allowed(key)} | {key.help} | {key.role} | "
        f"{read_where(key)} |\n"
        for key in keys
    )
    return "| Key | Default | Allowed | Meaning | Role | Read only where |\n|---|---|---|---|---|---|\n" + "".join(rows)


def commented_toml(keys: Iterable[Key] = KEYS.values()) -> str:
    lines = []
    for key in keys:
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
