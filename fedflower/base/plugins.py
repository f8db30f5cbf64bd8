"""Users' own code, named as `module:attribute`."""

import importlib
import os
import sys
from typing import Any

from fedflower.base.errors import InputError, did_you_mean


def is_plugin(name: str) -> bool:
    module, colon, attribute = name.partition(":")
    return bool(colon) and attribute.isidentifier() and all(part.isidentifier() for part in module.split("."))


def load_object(spec: str, key: str) -> Any:
    """Import `module:attribute`, from the environment or the current directory. `key` is for the message."""
    if not is_plugin(spec):
        raise InputError(f"{key} = {spec!r} is not of the form module:name, as in my_code:build.")
    module_name, _, attribute = spec.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(
            f"{key} = {spec!r}: importing {module_name} failed ({type(error).__name__}: {error}). "
            "It must be installed, or lie in the current directory."
        ) from None
    if not hasattr(module, attribute):
        hint = did_you_mean(attribute, dir(module))
        raise InputError(f"{key} = {spec!r}: {module_name} has no {attribute!r}.{hint}")
    return getattr(module, attribute)
