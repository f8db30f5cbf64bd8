"""Configs as people keep and type them: presets, TOML files and KEY=VALUE settings."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from fedflower.base.errors import InputError, did_you_mean
from fedflower.base.text import decode_text
from fedflower.config.catalogue import KEYS, canonical_key
from fedflower.config.options import dotted
from fedflower.config.schema import Config
from fedflower.config.values import read_float

MAX_FILE_BYTES = 16 * 2**20
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def load_config(
    source: str | Path | None = None, settings: Iterable[str] | None = None, *, remote: bool = False
) -> Config:
    """A preset or TOML file (or the defaults), with `KEY=VALUE` settings on top.

    With `remote`, the paths of data and weights are another machine's, and stay as typed.
    """
    return Config.parse(
        overlay(read_values(source, remote), resolve_paths(parse_settings(settings), Path.cwd(), remote))
    )


def overlay(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A new `topology` also drops the graph that a stored config carries."""
    return {**values, **({"topology-data": ""} if "topology" in changes else {}), **changes}


def read_values(source: str | Path | None, remote: bool = False) -> dict[str, Any]:
    if source is None:
        return {}
    file = find_file(source, preset_folder())
    values = canonical_table(read_toml(file), file)
    if not values:
        raise InputError(f"{file} sets no key. Leave it out to run the defaults.")
    if tables := [key for key, value in values.items() if isinstance(value, dict)]:
        raise InputError(
            f"{file} has the table [{tables[0]}], but a config is flat `key = value` lines. "
            "For a sweep file, use `fedflower sweep`."
        )
    return resolve_paths(values, file.parent, remote)


def preset_folder() -> Path:
    return Path(str(resources.files("fedflower.configs")))


def find_file(source: str | Path, presets: Path) -> Path:
    file = Path(source).expanduser()
    if file.is_file():
        return file.resolve()
    known = {preset.stem: preset for preset in sorted(presets.glob("*.toml"))}
    name = canonical_key(str(source)).removesuffix(".toml")
    if name in known:
        return known[name]
    raise InputError(
        f"{str(source)!r} is neither a file nor a preset.{did_you_mean(name, known)} Presets: {', '.join(known)}."
    )


def read_toml(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{file} is larger than {MAX_FILE_BYTES // 2**20} MiB, so it is not a config.")
    text = re.sub(r"\r\n?", "\n", decode_text(file.read_bytes()))
    # Text pasted from a web page can have no-break spaces, which nobody can see, around its `=`.
    text = re.sub(r"(?m)^[^=\n]*=[^\S\n]*", lambda start: start[0].replace("\xa0", " "), text)
    try:
        return tomllib.loads(text, parse_float=read_float)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        raise InputError(
            f"{file} is not valid TOML: {error}\n    {line.strip()[:200]}\n"
            "Write one `key = value` per line, text in straight quotes ('...' for backslashes), decimals with a point."
        ) from None


def canonical_table(table: Mapping[str, Any], file: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in table.items():
        if canonical_key(key) in values:
            raise InputError(f"{file} sets {canonical_key(key)} twice, in different spellings. Keep one.")
        values |= dotted(canonical_key(key), value)
    return values


def parse_settings(settings: Iterable[str] | None) -> dict[str, Any]:
    values = {}
    for setting in settings or ():
        key, equals, text = setting.partition("=")
        if not equals:
            raise InputError(f"--set {setting!r} needs the form KEY=VALUE, as in --set strategy=gossip.")
        values[canonical_key(key)] = _typed(canonical_key(key), text.strip())
    return values


def resolve_paths(values: Mapping[str, Any], base: Path, remote: bool = False) -> dict[str, Any]:
    """Make the paths of inputs absolute. They are sought in `base`, then in the current directory."""
    resolved = dict(values)
    for key, value in values.items():
        place = KEYS[key].path if key in KEYS else None
        if not place or (remote and place == "server") or not isinstance(value, str) or not value.strip():
            continue
        path = Path(os.path.expanduser(value.strip()))
        # A folder that happens to be called `ring` or `digits` must not change what the name means.
        if canonical_key(value) not in KEYS[key].choices:
            found = (file for file in (base / path, Path.cwd() / path) if os.path.exists(file))
            resolved[key] = str(existing.resolve()) if (existing := next(found, None)) else os.path.expanduser(value)
    return resolved


def _typed(key: str, text: str) -> Any:
    """The key's own type where the text allows it; otherwise the text, which validation then explains."""
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    annotation = KEYS[key].type if key in KEYS else str
    if annotation is bool:
        return _BOOLEANS.get(text.lower(), text)
    if annotation in (int, float):
        for read_number in (int, read_float):
            try:
                return read_number(text)
            except ValueError:
                continue
    return text
