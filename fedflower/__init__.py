"""Federated image classification on Flower: centralized, decentralized, and which to choose."""

import os
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# `strategies`, `topologies` and `configs` are too common to install as top-level names. A wheel holds them
# inside this package; in a checkout or an app bundle they stand beside it.
if not os.path.isdir(os.path.join(__path__[0], "strategies")):
    __path__.append(os.path.dirname(__path__[0]))

if TYPE_CHECKING:
    from fedflower.api import Config, InputError, Run, RunError, load_config, load_model, load_run, resume, run

__all__ = ["Config", "InputError", "Run", "RunError", "load_config", "load_model", "load_run", "resume", "run"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `fedflower --help` and Flower's own validation stay quick.
    if name in __all__:
        from fedflower import api

        return getattr(api, name)
    raise AttributeError(f"module 'fedflower' has no attribute {name!r}")
