"""`fedflower recommend`."""

from pathlib import Path
from typing import Annotated

import typer

from fedflower.cli.options import ConfigArgument, NodesOption, SetOption, StudyOption
from fedflower.cli.studies import DryRunOption


def recommend(
    out: StudyOption,
    config: ConfigArgument = None,
    settings: SetOption = None,
    hours: Annotated[float | None, typer.Option(metavar="H", help="Time that the fleet has. It needs links.")] = None,
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Runs that confirm each finalist and baseline.")] = 3,
    trials: Annotated[int, typer.Option(min=1, max=1000, help="Most candidates to try.")] = 18,
    passes: Annotated[
        float | None,
        typer.Option(metavar="P", help="Most passes over all images for one candidate.  [default: 5 to 20]"),
    ] = None,
    nodes: NodesOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Find the best way to train on your sites and links, test it, and say whether federating pays.

    It searches the keys that you leave open, and writes report.html, best.toml and recommendation.json. Run it again
    to go on after a stop.

    \b
    Example:
      fedflower recommend --set dataset=sites --set links=links.csv --hours 2 --out plan
    """
    from fedflower.config import Config
    from fedflower.config.files import overlay, parse_settings, read_values, resolve_paths

    given = overlay(read_values(config), resolve_paths(parse_settings(settings), Path.cwd()))
    Config.parse({"validation-share": 0.1, **given})  # a slip is refused before torch takes its seconds to load

    from fedflower.studies.recommend import question, recommending

    folder = out.expanduser().resolve()
    asked = question.Question.of(given, hours, passes, seeds, trials)
    if found := recommending.recommend(asked, folder, nodes, dry_run):
        print("", *found.answer, f"  {found.command}", "", f"Report: {folder / 'report.html'}", sep="\n")
