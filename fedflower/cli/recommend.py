"""`fedflower recommend` and `fedflower audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedflower.base.errors import InputError
from fedflower.cli.options import ConfigArgument, NodesOption, SetOption, SuperLinkOption
from fedflower.cli.studies import DryRunOption

if TYPE_CHECKING:
    from fedflower.studies.recommend.hosts import Host
    from fedflower.studies.recommend.question import Question

OutOption = Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder for the result.", show_default=False)]


def recommend(
    out: OutOption,
    config: ConfigArgument = None,
    settings: SetOption = None,
    superlink: SuperLinkOption = None,
    hours: Annotated[
        float | None,
        typer.Option(metavar="H", help="Time for this command. In a simulation with links, the time for the plan."),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Runs that confirm each finalist that trains.")] = 3,
    trials: Annotated[int, typer.Option(min=1, max=1000, help="Most candidates in a search.")] = 18,
    passes: Annotated[
        float | None,
        typer.Option(metavar="P", help="Most passes over all images for one candidate.  [default: 3 to 20]"),
    ] = None,
    nodes: NodesOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Say whether federating pays for each site, and find the best way to train.

    It searches the keys that you leave open, and writes report.html, best.toml and recommendation.json. Run it again
    to go on after a stop.

    \b
    Examples:
      fedflower recommend --superlink fleet --out plan
      fedflower recommend --set dataset=sites --out plan
    """
    question = _question(config, settings, superlink=superlink, hours=hours, passes=passes, seeds=seeds, trials=trials)

    from fedflower.studies.recommend import recommending

    with _host(question, out.expanduser().resolve(), nodes, times=True) as host:
        found = recommending.recommend(question, host, dry_run)
    if found:
        table = found.site_table().for_reading()
        print("", found.answer[0], "", table.to_text() + table.caption, "", sep="\n")
        print(*found.answer[1:], *(f"{lead}\n  {command}" for lead, command in found.commands), sep="\n\n")
        print(f"\nReport: {host.folder / 'report.html'}")


def audit(
    out: OutOption,
    config: ConfigArgument = None,
    settings: SetOption = None,
    superlink: SuperLinkOption = None,
    nodes: NodesOption = None,
) -> None:
    """Check each site's images for copies, wrong labels and classes that are too small.

    It writes report.html and audit.json. A device tells only counts, and keeps the list of its files for its staff.

    \b
    Examples:
      fedflower audit --superlink fleet --out audit
      fedflower audit --set dataset=sites --out audit
    """
    question, folder = _question(config, settings, superlink=superlink), out.expanduser().resolve()

    from fedflower.report.audit_summary import audit_sentences, site_table
    from fedflower.studies.recommend import auditing

    found = auditing.audit(question, folder, lambda scratch: _host(question, scratch, nodes, times=False))
    table = site_table(found).for_reading().without("too_small_to_score")
    print("", table.to_text(), *audit_sentences(found), "", f"Report: {folder / 'report.html'}", sep="\n")


def _question(config: str | None, settings: list[str] | None, **limits: Any) -> "Question":
    """A slip is refused before torch takes its seconds to load."""
    from fedflower.config.files import overlay, parse_settings, read_values, resolve_paths
    from fedflower.studies.recommend.question import Question

    return Question.of(overlay(read_values(config), resolve_paths(parse_settings(settings), Path.cwd())), **limits)


def _host(question: "Question", folder: Path, nodes: int | None, times: bool) -> "Host":
    from fedflower.studies.recommend.devices import Devices
    from fedflower.studies.recommend.simulated import Simulation

    if question.superlink and nodes:
        raise InputError("--nodes is for a simulation, and --superlink asks real devices. Leave one of them out.")
    return Devices(folder, question, times) if question.superlink else Simulation(folder, nodes)
