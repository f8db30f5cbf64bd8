"""Values as people type them, and what to say when they are wrong."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import ErrorDetails

from fedflower.base.errors import InputError
from fedflower.config.catalogue import KEYS, kebab
from fedflower.config.hints import key_hint, value_hint
from fedflower.config.keys.declaration import AUTO, MAX_ROUNDS

Scalar = bool | int | float | str


class _OneOrAThousand(float):
    """A number typed as 1.000, which much of the world writes for a thousand."""


def read_float(text: str) -> float:
    return (_OneOrAThousand if re.fullmatch(r"\+?[1-9]\d{0,2}\.000", text) else float)(text)


def parse_ranges(key: str, text: str) -> list[int]:
    """`"1,4-6"` gives [1, 4, 5, 6]."""
    numbers: set[int] = set()
    for part in filter(None, (part.strip() for part in text.split(","))):
        bounds = [bound.strip() for bound in part.split("-")]
        if len(bounds) > 2 or not all(bound.isdecimal() for bound in bounds):
            raise InputError(f"{key}: cannot read {part!r}. Write numbers and ranges, such as 1,5,10-12.")
        first, last = int(bounds[0]), int(bounds[-1])
        if not first <= last <= MAX_ROUNDS:
            raise InputError(f"{key}: {part!r} must rise, and end at or below {MAX_ROUNDS}.")
        numbers.update(range(first, last + 1))
    return sorted(numbers)


def plain(value: Any) -> Any:
    """NumPy's numbers and arrays as Python's own, and a tuple or a range as a list."""
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0:
        return [plain(item) for item in value]
    if not hasattr(value, "item") or callable(value):
        return value
    # A float32 that was typed as 0.1 holds 0.10000000149.
    return float(f"{value.item():.7g}") if str(getattr(value, "dtype", "")).endswith("float32") else value.item()


def tidy(name: str, value: Any) -> Any:
    if (key := KEYS.get(name)) is None:
        return value
    if isinstance(value, _OneOrAThousand) and key.type is int:
        raise InputError(f"{name} = {value:.3f} can mean {value:.0f} or {1000 * value:.0f}. Write one of those.")
    if isinstance(value, float):
        value = int(value) if key.type is int and value.is_integer() else float(value)
    if key.is_list and not isinstance(value, str | bool):
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)
    if isinstance(value, bool) and not key.names and "on" in key.choices:
        return "on" if value else "off"
    if not isinstance(value, str) or value == key.default:
        return value
    value = value.strip()
    spelling = kebab(value.lower())
    if spelling in key.choices or (key.is_automatic and spelling == AUTO):
        return spelling
    if key.plugin and not any(mark in value for mark in ":/\\."):
        return value.lower() if name == "model" else spelling  # timm's names have underscores
    return value


def not_one_of(name: str, value: object) -> str:
    key = KEYS[name]
    others = {"class": " or module:Class", "function": ", a .json file or module:function", None: ""}[key.plugin]
    allowed = ", ".join(key.choices) + others
    return f"{name} = {value!r} is not one of {allowed}.{value_hint(name, str(value))}"


def explain(problem: ErrorDetails) -> str:
    if not problem["loc"]:
        return str(problem["ctx"]["error"])
    name, value = str(problem["loc"][0]), problem["input"]
    if problem["type"] == "extra_forbidden":
        return f"Unknown key {name!r}.{key_hint(name)} `fedflower keys` lists them all."
    if problem["type"] == "literal_error":
        return not_one_of(name, value)
    requirement = problem["msg"].replace("Input should", "it must").replace("String should", "it must")
    is_quoted_number = isinstance(value, str) and value.replace(".", "", 1).isdecimal()
    remedy = " Write it without quotes." if is_quoted_number else ""
    return f"{name} = {value!r}: {requirement.replace('a valid ', 'of type ')}.{remedy}"
