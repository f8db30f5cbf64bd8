"""The Python API, for scripts and notebooks. Import these names from `fedflower`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from fedflower.api.own_code import spec_of
from fedflower.base import scripts
from fedflower.base.errors import InputError, RunError
from fedflower.config import Config, Scalar, canonical_key
from fedflower.config.files import load_config, overlay, read_values, resolve_paths
from fedflower.config.options import dotted
from fedflower.runs.reader import Run, load_run

if TYPE_CHECKING:
    from torch import nn

    from fedflower.studies.contract import Check

__all__ = ["Config", "InputError", "Run", "RunError", "check", "load_config", "load_model", "load_run", "resume", "run"]


Setting = Scalar | Path | Callable[..., Any] | Mapping[str, Scalar]


def run(
    config: Config | str | Path | None = None,
    /,
    *,
    out: str | Path | None = None,
    nodes: int | None = None,
    quiet: bool = False,
    **settings: Setting,
) -> Run:
    """Simulate one run through Flower, and return its folder.

    `config` is a Config, a preset's name or a TOML file. `settings` change its keys, with `_` for `-`:

        fedflower.run(strategy="gossip", topology="ring", num_server_rounds=10).accuracy()

    A key that takes `module:name` also takes the class or function itself.
    """
    values = config.to_dict() if isinstance(config, Config) else read_values(config)
    values = overlay(values, _typed(settings | ({"output_dir": out} if out else {})))
    return _run(Config.parse(values), nodes, quiet)


def resume(folder: str | Path, /, *, rounds: int = 0, quiet: bool = False, **settings: Setting) -> Run:
    """Continue a run, or extend it to `rounds` in all."""
    return _run(_typed({**settings, "resume": folder, "resume_rounds": rounds}), None, quiet)


def check(*, out: str | Path | None = None, quiet: bool = True, **settings: Setting) -> "list[Check]":
    """Check that a method learns, survives dropouts, repeats and resumes exactly. Raises RunError where it does not.

    fedflower.check(strategy=MyMethod)
    """
    from fedflower.studies.contract import check_contract

    with TemporaryDirectory() as scratch:
        checks = check_contract(_typed(settings), Path(out or scratch).expanduser().resolve(), quiet)
    if broken := [f"{one.case}: {one.promise}? No. {one.problem}" for one in checks if one.problem]:
        raise RunError("\n".join(broken))
    return checks


def load_model(run: Run | str | Path, best: bool = False) -> "nn.Module":
    """A run's trained model, as the stock architecture in evaluation mode. Its `info` has the normalization.

    `best` takes the model with the best validation score, in place of the last one.
    """
    from fedflower.models import stored

    return stored.load_model(run, best=best)


def _typed(settings: dict[str, Setting]) -> dict[str, Scalar]:
    if scripts.is_loading.get():
        raise InputError("its definition depends on a run's result, or on a statement that starts a run")
    values: dict[str, Any] = {}
    for key, value in ((canonical_key(key), value) for key, value in settings.items()):
        typed = spec_of(key, value) if callable(value) else str(value) if isinstance(value, Path) else value
        values |= dotted(key, typed)
    return resolve_paths(values, Path.cwd())


def _run(settings: Config | dict[str, Scalar], nodes: int | None, quiet: bool) -> Run:
    from fedflower.launch.runner import run_one

    return load_run(str(run_one(settings, nodes, quiet=quiet).folder))
