"""The Python API, for scripts and notebooks. Import these names from `fedflower`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from fedflower.api.settings import UNKNOWN, Settings, inputs_folder
from fedflower.base.errors import InputError, RunError
from fedflower.config import Config, Scalar
from fedflower.config.files import load_config, overlay, read_values
from fedflower.runs.reader import Run, load_run

if TYPE_CHECKING:
    from torch import nn

    from fedflower.studies.contract import Check
    from fedflower.studies.stored import StoredStudy

__all__ = [
    "Config", "InputError", "Run", "RunError", "check", "load_config", "load_model", "load_run", "load_study", "resume",
    "run", "sweep",
]  # fmt: skip


def run(
    config: Config | str | Path | None = None,
    /,
    *,
    out: str | Path | None = None,
    nodes: int | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Simulate one run through Flower, and return its folder.

    `config` is a Config, a preset's name or a TOML file. `settings` change its keys, with `_` for `-`:

        fedflower.run(strategy="gossip", topology="ring", num_server_rounds=10).accuracy()

    A key that takes `module:name` also takes the class or function itself. `dataset` also takes a pair of arrays, a
    torch Dataset or a datasets.Dataset, and `partition` each client's row numbers or a Flower Datasets partitioner.
    """
    base, given = _values_of(config), settings | ({"output_dir": out} if out else {})
    typed = Settings(given, base, inputs_folder(given.get("output_dir") or base.get("output-dir")))
    return _run(Config.parse(overlay(base, typed.values)), nodes, quiet)


def sweep(
    config: Config | str | Path | None = None,
    /,
    *,
    out: str | Path,
    axes: Mapping[str, Iterable[Any]] | None = None,
    tune: Mapping[str, Iterable[Any]] | None = None,
    title: str = "",
    baseline: str = "",
    nodes: int | None = None,
    quiet: bool = False,
    **settings: Any,
) -> "StoredStudy":
    """Run a grid of configs, and write its report. Calling it again goes on where it stopped.

    The arguments are those of a sweep file, and take all that `run` takes. `config` is what the runs start from:

        fedflower.sweep(axes={"strategy": ["fedavg", "gossip"], "seed": range(3)}, out="studies/modes").table()

    Without `axes`, `config` is a sweep's file or name, and `settings` win over it.
    """
    from fedflower.studies.grid import read_sweep
    from fedflower.studies.runner import run_sweep

    folder = Path(out).expanduser().resolve()
    if axes is None:
        if not isinstance(config, str | Path) or tune or title or baseline:
            raise InputError('sweep needs axes, such as axes={"seed": [0, 1, 2]}, or else only a sweep file and keys.')
        study = read_sweep(config, Settings(settings, {}, inputs_folder(folder), UNKNOWN).values)
    else:
        base = _values_of(config)
        typed = Settings(settings, base, inputs_folder(folder))
        content = {"title": title or folder.name, "baseline": baseline, "axes": typed.lists(axes)}
        content |= {"tune": typed.lists(tune)} if tune else {}
        stated = config.changes() if isinstance(config, Config) else {"base": str(config)} if config else {}
        study = read_sweep(overlay(stated, typed.values) | content)
    return run_sweep(study, folder, nodes, quiet)


def load_study(folder: str | Path, baseline: str = "") -> "StoredStudy":
    """Open a study's folder. Its `table()` and `rounds()` are DataFrames."""
    from fedflower.studies import stored

    return stored.load_study(folder, baseline)


def resume(folder: str | Path, /, *, rounds: int = 0, quiet: bool = False, **settings: Any) -> Run:
    """Continue a run, or extend it to `rounds` in all."""
    given = {**settings, "resume": folder, "resume_rounds": rounds}
    return _run(Settings(given, load_run(folder).config.to_dict(), inputs_folder(folder)).values, None, quiet)


def check(*, out: str | Path | None = None, quiet: bool = True, **settings: Any) -> "list[Check]":
    """Check that a method learns, survives dropouts, repeats and resumes exactly. Raises RunError where it does not.

    fedflower.check(strategy=MyMethod)
    """
    from fedflower.studies.contract import check_contract

    with TemporaryDirectory() as scratch:
        folder = Path(out or Path(scratch, "check")).expanduser().resolve()
        checks = check_contract(Settings(settings, {}, inputs_folder(folder)).values, folder, quiet)
    if broken := [f"{one.case}: {one.promise}? No. {one.problem}" for one in checks if one.problem]:
        raise RunError("\n".join(broken))
    return checks


def load_model(run: Run | str | Path, best: bool = False) -> "nn.Module":
    """A run's trained model, as the stock architecture in evaluation mode. Its `info` has the normalization.

    `best` takes the model with the best validation score, in place of the last one.
    """
    from fedflower.models import stored

    return stored.load_model(run, best=best)


def _values_of(config: Config | str | Path | None) -> dict[str, Any]:
    return config.to_dict() if isinstance(config, Config) else read_values(config)


def _run(settings: Config | dict[str, Scalar], nodes: int | None, quiet: bool) -> Run:
    from fedflower.launch.runner import run_one

    return load_run(str(run_one(settings, nodes, quiet=quiet).folder))
