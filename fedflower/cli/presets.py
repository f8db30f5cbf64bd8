"""`fedflower presets`."""

from itertools import takewhile
from pathlib import Path
from typing import Annotated

import click
import typer

from fedflower.base.errors import InputError, did_you_mean


def presets(
    name: Annotated[
        str, typer.Argument(metavar="[NAME]", help="Print this one's file, to read or to copy.", show_default=False)
    ] = "",
) -> None:
    """List the built-in presets and sweeps, or print one.

    \b
    Example:
      fedflower presets cifar10-gossip > mine.toml
    """
    from fedflower.config import canonical_key
    from fedflower.config.files import preset_folder

    kinds = {
        "Presets, for `fedflower run NAME`": sorted(preset_folder().glob("*.toml")),
        "Sweeps, for `fedflower sweep NAME --out DIR`": sorted(preset_folder().glob("sweeps/*.toml")),
    }
    if name:
        known, name = {file.stem: file for files in kinds.values() for file in files}, canonical_key(name)
        if not (file := known.get(name.removesuffix(".toml"))):
            raise InputError(f"{name!r} is no preset or sweep.{did_you_mean(name, known)} Leave it out to list them.")
        print(file.read_text("utf-8"), end="")
        return
    page = click.get_current_context().make_formatter()
    for kind, files in kinds.items():
        with page.section(kind):
            page.write_dl([(file.stem, _opening_comment(file)) for file in files])
    print(page.getvalue(), end="")


def _opening_comment(file: Path) -> str:
    comments = takewhile(lambda line: line.startswith("#"), file.read_text("utf-8").splitlines())
    return " ".join(line.lstrip("# ") for line in comments)
