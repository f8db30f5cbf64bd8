"""`fedflower check`."""

from pathlib import Path
from typing import Annotated

import typer

from fedflower.cli.options import SetOption


def check(
    settings: SetOption = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the runs in this folder.")] = None,
) -> None:
    """Check that a method of your own learns, survives dropouts, repeats and resumes exactly.

    It makes a few small runs on the embedded digits. The exit status is 1 if a promise is broken.

    \b
    Example:
      fedflower check --set strategy=mine:Method
    """
    from tempfile import TemporaryDirectory

    from fedflower.config.files import parse_settings, resolve_paths
    from fedflower.studies.contract import check_contract

    with TemporaryDirectory() as scratch:
        folder = (out or Path(scratch)).expanduser().resolve()
        checks = check_contract(resolve_paths(parse_settings(settings), Path.cwd()), folder)
    for one in checks:
        print(f"{'FAILED' if one.problem else 'ok':<7}{one.case}: {one.promise}. {one.problem}".rstrip())
    if any(one.problem for one in checks):
        raise typer.Exit(1)
