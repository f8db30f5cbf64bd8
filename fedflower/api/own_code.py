"""Name a class or function of the caller's so that the server and the workers, which are other processes, find it."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedflower.base import scripts
from fedflower.base.errors import InputError
from fedflower.base.plugins import load_object
from fedflower.config import KEYS


def spec_of(key: str, code: Callable[..., Any]) -> str:
    if key not in KEYS or not KEYS[key].plugin or not (inspect.isclass(code) or inspect.isfunction(code)):
        takes_code = key in KEYS and KEYS[key].plugin
        raise InputError(f"{key} cannot be {code!r}." + (f" Pass the {KEYS[key].plugin} itself." if takes_code else ""))
    module, name = sys.modules.get(code.__module__), code.__name__
    if code.__module__.startswith("fedflower.") and (built_in := _built_in_name(code)):
        return built_in
    file = Path(getattr(module, "__file__", None) or "")
    if code.__module__ == "__main__" and not (file.suffix == ".py" and file.is_file()):
        raise InputError(
            f"{name} is defined in a notebook or at a prompt, where Flower's workers cannot import it. Put it in a "
            "file with its imports: in a notebook, begin its cell with `%%writefile my_method.py`. Then pass "
            f'{key.replace("-", "_")}="my_method:{name}".'
        )
    if getattr(module, name, None) is not code:
        raise InputError(f"Flower's workers must import {code.__qualname__}. Define it at the top level of its file.")
    if code.__module__ != "__main__":
        return f"{code.__module__}:{name}"
    _check_definition(key, spec := f"{file.resolve()}:{name}", code, file.resolve())
    return spec


def _built_in_name(code: Any) -> str:
    if code.__module__.startswith("fedflower.rules."):
        from fedflower.rules import RULES

        return next((name for name, rule in RULES.items() if rule is code), "")
    return getattr(code, "name", "")


def _check_definition(key: str, spec: str, code: Any, script: Path) -> None:
    """The workers run only the definitions in the script, so these must not depend on what it has done since."""
    if code.__name__.encode() not in scripts.definitions_source(script, code.__name__):
        raise InputError(
            f"Define {code.__name__} at the top level of {script.name}, outside any loop or `__main__` block."
        )
    fresh = vars(sys.modules[load_object(spec, key).__module__])
    live = vars(sys.modules["__main__"])
    for name in sorted(scripts.globals_read(script, code.__name__) & live.keys() - {"__name__", "__file__"}):
        if name not in fresh or _plain_values(live[name]) != _plain_values(fresh[name]):
            hint = {"local-rule": "rule"}.get(key, key)
            remedy = f"Pass the value as {hint}_options" if f"{hint}-options" in KEYS else "Make it a constant"
            raise InputError(
                f"{code.__name__} depends on `{name}`, which {script.name} sets or changes as it runs. Flower's "
                f"workers see only its definitions. {remedy}."
            )


def _plain_values(value: Any, depth: int = 5) -> object:
    """What can be compared of two objects that two executions of one statement have made."""
    if inspect.isroutine(value) or inspect.ismodule(value) or not depth:
        return None
    if inspect.isclass(value):
        value = {name: item for name, item in vars(value).items() if name[0] != "_"}
    elif hasattr(value, "tolist"):
        return repr(value.tolist())
    elif hasattr(value, "__dict__") and not isinstance(value, Mapping | Path):
        value = vars(value)
    if isinstance(value, Mapping):
        return {repr(key): _plain_values(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_values(item, depth - 1) for item in value]
    return re.sub(r" at 0x\w+|<class .*?>", "", repr(value))
