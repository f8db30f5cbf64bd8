"""The Python API, for scripts and notebooks. Import these names from `fedflower`."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedflower.base.errors import InputError, RunError
from fedflower.config import Config, Scalar, canonical_key
from fedflower.config.files import load_config, overlay, read_values, resolve_paths
from fedflower.runs.reader import Run, load_run

if TYPE_CHECKING:
    from torch import nn

__all__ = ["Config", "InputError", "Run", "RunError", "load_config", "load_model", "load_run", "resume", "run"]


def run(
    config: Config | str | Path | None = None,
    /,
    *,
    out: str | Path | None = None,
    nodes: int | None = None,
    quiet: bool = False,
    **settings: Scalar | Path,
) -> Run:
    """Simulate one run through Flower, and return its folder.

    `config` is a Config, a preset's name or a TOML file. `settings` change its keys, with `_` for `-`:

        fedflower.run(strategy="gossip", topology="ring", num_server_rounds=10).accuracy()
    """
    values = config.to_dict() if isinstance(config, Config) else read_values(config)
    values = overlay(values, _typed(settings | ({"output_dir": out} if out else {})))
    return _run(Config.parse(values).to_dict(), nodes, quiet)


def resume(folder: str | Path, /, *, rounds: int = 0, quiet: bool = False, **settings: Scalar | Path) -> Run:
    """Continue a run, or extend it to `rounds` in all."""
    return _run(_typed({**settings, "resume": folder, "resume_rounds": rounds}), None, quiet)


def load_model(run: Run | str | Path) -> "nn.Module":
    """A run's trained model, as the stock architecture in evaluation mode. Its `info` has the normalization."""
    from fedflower.models import stored

    return stored.load_model(run)


def _typed(settings: dict[str, Scalar | Path]) -> dict[str, Scalar]:
    values = {canonical_key(key): str(value) if isinstance(value, Path) else value for key, value in settings.items()}
    return resolve_paths(values, Path.cwd())


def _run(settings: dict[str, Scalar], nodes: int | None, quiet: bool) -> Run:
    from fedflower.launch.runner import run_one

    return load_run(str(run_one(settings, nodes, quiet=quiet).folder))
