"""Federated image classification on Flower: centralized, decentralized, and which to choose."""

import os
from importlib import import_module
from typing import Any

__version__ = "0.1.0"

__all__ = [
    "Config", "InputError", "Run", "RunError", "check", "load_config", "load_model", "load_run", "load_study", "resume",
    "run", "sweep",
]  # fmt: skip

# `strategies`, `topologies` and `configs` are too common to install as top-level names. A wheel holds them
# inside this package; in a checkout or an app bundle they stand beside it.
if not os.path.isdir(os.path.join(__path__[0], "strategies")):
    __path__.append(os.path.dirname(__path__[0]))


def __getattr__(name: str) -> Any:
    # Lazy, so that `fedflower --help` and Flower's own validation stay quick. __init__.pyi has the types.
    if name in __all__:
        return getattr(import_module("fedflower.api"), name)
    raise AttributeError(f"module 'fedflower' has no attribute {name!r}")
