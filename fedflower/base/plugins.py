"""Users' own code, named as `module:attribute` or `script.py:attribute`."""

import ast
import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from fedflower.base import scripts
from fedflower.base.errors import InputError, did_you_mean

SEARCH_PATH = "FEDFLOWER_PLUGIN_PATH"
"""How a command hands its own `sys.path` to the server and the workers that it starts."""

guards: list[Callable[[str], None]] = []
"""On a device, these raise for a plug-in that its site has not approved."""


def is_plugin(name: str) -> bool:
    module, colon, attribute = name.rpartition(":")
    is_module = all(part.isidentifier() for part in module.split("."))
    return bool(colon) and attribute.isidentifier() and (is_module or module.endswith(".py"))


def check_allowed(spec: str) -> None:
    for guard in guards:
        guard(spec)


def load_object(spec: str, key: str) -> Any:
    """Import `module:attribute`, from the environment or the current directory. `key` is for the message."""
    if not is_plugin(spec):
        raise InputError(f"{key} = {spec!r} is not of the form module:name, as in my_code:build.")
    check_allowed(spec)
    module_name, _, attribute = spec.rpartition(":")
    _extend_search_path()
    try:
        script = _script_of(spec)
        module = scripts.load_definitions(script, attribute) if script else importlib.import_module(module_name)
    except Exception as error:
        raise InputError(
            f"{key} = {spec!r}: importing {module_name} failed ({type(error).__name__}: {error}). "
            "It must be installed, or lie in the current directory."
        ) from None
    if not hasattr(module, attribute):
        hint = did_you_mean(attribute, dir(module))
        raise InputError(f"{key} = {spec!r}: {module_name} has no {attribute!r}.{hint}")
    loaded_hash(spec)
    return getattr(module, attribute)


def source_hash(spec: str) -> str:
    """A hash of the plug-in's source as it is on disk now, with the user's other modules that it imports."""
    script, digest = _script_of(spec), hashlib.sha256()
    for name, file in sorted(source_files(spec).items()):
        source = scripts.definitions_source(file, spec.rpartition(":")[2]) if file == script else file.read_bytes()
        digest.update(b"%b\0%b\0" % (name.encode(), source.replace(b"\r\n", b"\n")))
    return digest.hexdigest()[:16]


@cache
def loaded_hash(spec: str) -> str:
    """The hash from when this process imported it. A later edit does not change what the process runs."""
    return source_hash(spec)


def source_files(spec: str) -> dict[str, Path]:
    """The files by their paths as modules. Installed code is followed only within the plug-in's own package."""
    module, _, attribute = spec.rpartition(":")
    script = _script_of(spec)
    files: dict[str, Path] = {script.name: script} if script else {}
    waiting = imported_by(scripts.definitions_source(script, attribute), "") if script else [module]
    while waiting:
        top, *inner = parts = waiting.pop().split(".")
        is_own = not script and top == module.partition(".")[0]
        if not is_own and (top == "fedflower" or top in sys.stdlib_module_names):
            continue
        root = script.parent if script and _module_file(script.parent / top) else _root_of(top)
        if root is None or (is_installed(root) and not is_own):
            continue
        waiting += [".".join(parts[:-1])] if inner and top != "fedflower" else []
        if (file := _module_file(root.joinpath(*parts))) and (name := file.relative_to(root).as_posix()) not in files:
            files[name] = file
            waiting += imported_by(file.read_bytes(), ".".join(file.relative_to(root).parent.parts))
    return files


def loose_files(spec: str) -> dict[str, Path]:
    """The files, where they can be copied elsewhere. A package, or code that opens files beside itself, cannot."""
    files = source_files(spec)
    is_bound = any(
        "/" in name or is_installed(file) or b"__file__" in file.read_bytes() for name, file in files.items()
    )
    return {} if is_bound else files


def _module_file(stem: Path) -> Path | None:
    return next((file for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")) if file.is_file()), None)


def is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts))


def _script_of(spec: str) -> Path | None:
    module = spec.rpartition(":")[0]
    path = Path(module).expanduser()
    return path.resolve() if module.endswith(".py") and (path.is_file() or os.sep in module) else None


def _extend_search_path() -> None:
    for folder in (*os.environ.get(SEARCH_PATH, "").split(os.pathsep), os.getcwd()):
        if folder and folder not in sys.path:
            sys.path.append(folder)


def _root_of(top_module: str) -> Path | None:
    _extend_search_path()
    try:
        found = importlib.util.find_spec(top_module)
    except ValueError:  # a module without a file, as the running script is
        return None
    places = found and (found.submodule_search_locations or [found.origin or ""])
    return next((Path(place).parent for place in places or () if place), None)


def imported_by(source: bytes, package: str) -> list[str]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # importing it will say so
        return []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= (package.count(".") + 1 if package else 0):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return names
