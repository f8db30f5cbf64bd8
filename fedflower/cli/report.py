"""`fedflower report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Runs, or folders that hold runs at any depth.", show_default=False),
    ],
    out: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="Where to write: DIR itself, or ./report when there are several."),
    ] = None,
    smooth: Annotated[
        int, typer.Option("--smooth", metavar="N", min=0, help="Smooth the curves with a Hann window of N rounds.")
    ] = 0,
    baseline: Annotated[
        str, typer.Option("--baseline", metavar="NAME", help="The method against which all others get a verdict.")
    ] = "",
    links: Annotated[
        Path | None, typer.Option("--links", metavar="FILE", help="Time the runs on this table of link speeds.")
    ] = None,
    target: Annotated[
        float | None, typer.Option("--target", metavar="SHARE", help="Report the time to this score, such as 0.8.")
    ] = None,
) -> None:
    """Write one offline report.html, with its figures as PNG and PDF and its tables as CSV and LaTeX.

    \b
    Example:
      fedflower report runs/fedavg runs/ring --out both --smooth 30
    """
    from fedflower.report import write_report

    print(f"Report: {write_report(folders, out, smooth, baseline, links, target)}")
