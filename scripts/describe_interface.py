"""Print the interface of the fedflower that Python finds, as JSON. tests/fixtures keeps that of each release."""

import inspect
import json
import pkgutil
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import typer

import fedflower
from fedflower.cli import app
from fedflower.config import Config

PACKAGES = ("fedflower", "fedflower.strategies", "fedflower.topologies")


def modules() -> Iterator[str]:
    for package in PACKAGES:
        yield package
        folder = import_module(package).__path__[:1]
        yield from (found.name for found in pkgutil.walk_packages(folder, f"{package}.") if "__" not in found.name)


def parameters(code: Any) -> list[str] | None:
    """Each as it is written in a signature, with "*" before the keyword-only ones."""
    try:
        every = inspect.signature(code).parameters.values() if callable(code) else None
    except (TypeError, ValueError):
        return None
    if every is None or hasattr(code, "model_fields"):
        return None
    written = []
    for parameter in every:
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        if parameter.default is not parameter.empty:
            is_plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
            text += f"={parameter.default!r}" if is_plain else "=..."
        written += ["*"] * (parameter.kind is parameter.KEYWORD_ONLY and "*" not in written) + [text]
    return written


def members(kind: type) -> Iterator[str]:
    for owner in (owner for owner in kind.__mro__ if owner.__module__.startswith("fedflower")):
        names = [*vars(owner), *inspect.get_annotations(owner)]
        yield from (name for name in names if not name.startswith(("_", "model_config")))


def python_names() -> dict[str, dict[str, list[str] | None]]:
    """By module: what it exports or defines, and the members of the classes that it defines."""
    described: dict[str, dict[str, list[str] | None]] = {}
    for path in modules():
        module, names = import_module(path), described.setdefault(path, {})
        own = [n for n, item in vars(module).items() if getattr(item, "__module__", "") == path and n[0] != "_"]
        for name in sorted({*getattr(module, "__all__", ()), *own}):
            names[name] = parameters(item := getattr(module, name))
            for member in sorted(set(members(item))) if name in own and inspect.isclass(item) else ():
                names[f"{name}.{member}"] = parameters(getattr(item, member, None))
    return described


def commands(command: Any, path: str = "fedflower") -> dict[str, dict[str, Any]]:
    """By command: each argument and flag, with its default."""
    flags = {name: str(param.default) for param in command.params for name in param.opts + param.secondary_opts}
    below = (commands(sub, f"{path} {name}") for name, sub in getattr(command, "commands", {}).items())
    return {path: flags} | {name: flags for found in below for name, flags in found.items()}


if __name__ == "__main__":
    interface = {
        "version": fedflower.__version__,
        "exported": {path: sorted(vars(import_module(path)).get("__all__", ())) for path in modules()},
        "python": python_names(),
        "commands": commands(typer.main.get_command(app)),
        "keys": Config().to_dict(),
    }
    interface["exported"] = {path: names for path, names in interface["exported"].items() if names}
    print(json.dumps(interface, separators=(",", ":")).replace("},", "},\n"))
