"""`fedflower compare`, `sweep` and `stability`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedflower.base.errors import InputError
from fedflower.cli.options import ConfigArgument, NodesOption, SetOption, StudyOption

if TYPE_CHECKING:
    from fedflower.studies.expansion import Study

TopologiesOption = Annotated[str, typer.Option(metavar="A,B", help="Kinds or files, separated by commas.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Check the runs and show their cost, but start none.")]


def compare(
    out: StudyOption,
    config: ConfigArgument = None,
    settings: SetOption = None,
    topologies: TopologiesOption = "ring,exp",
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Runs of each mode.")] = 3,
    tune: Annotated[
        list[str] | None,
        typer.Option(metavar="[KEY=]A,B", help="Learning rates, or values of KEY, that each mode tries first."),
    ] = None,
    nodes: NodesOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Compare gossip with FedAvg at the same and at twice the bandwidth, and give a verdict.

    \b
    Example:
      fedflower compare --topologies ring,grid,exp --out studies/modes
    """
    from fedflower.config.files import load_config
    from fedflower.studies.modes import comparison_study

    if not (graphs := _graphs(topologies)):
        raise InputError("--topologies needs at least one graph, such as ring,exp.")
    _run_and_report(
        comparison_study(load_config(config, settings), graphs, seeds, _choices(tune or [])), out, nodes, dry_run
    )


def sweep(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A sweep's TOML file, or a built-in sweep's name.")],
    out: StudyOption,
    settings: SetOption = None,
    nodes: NodesOption = None,
    dry_run: DryRunOption = False,
    part: Annotated[
        str, typer.Option(metavar="I/N", help="Run only the Ith of N shares. The last to end writes the report.")
    ] = "1/1",
) -> None:
    """Run a grid of configs, tune each arm, and compare them in one report.

    Run it again to go on: finished runs are skipped, and broken ones resume.

    \b
    Example:
      fedflower sweep cpu-participation --out studies/participation
    """
    from fedflower.config.files import parse_settings, resolve_paths
    from fedflower.studies.grid import read_sweep

    _run_and_report(read_sweep(file, resolve_paths(parse_settings(settings), Path.cwd())), out, nodes, dry_run, part)


def stability(
    out: StudyOption,
    config: ConfigArgument = None,
    settings: SetOption = None,
    participation: Annotated[str, typer.Option(metavar="A,B", help="FedAvg's shares of clients.")] = "0.1,0.3,1",
    topologies: TopologiesOption = "ring,exp",
    repeats: Annotated[int, typer.Option(min=1, max=100, help="Twins per setting, each with another image.")] = 5,
    points: Annotated[int, typer.Option(min=1, max=10_000, help="Evenly spaced rounds to measure.")] = 10,
    nodes: NodesOption = None,
    dry_run: DryRunOption = False,
) -> None:
    """Train twins that differ in one training image, and plot how far they drift apart.

    \b
    Example:
      fedflower stability --set num-clients=20 --out studies/stability
    """
    from fedflower.config.files import load_config

    loaded, graphs = load_config(config, settings), _graphs(topologies)
    try:
        shares = [float(share) for share in _items(participation)]
    except ValueError:
        raise InputError(f"--participation {participation!r} must list shares, such as 0.1,0.5,1.") from None
    if not shares and not graphs:
        raise InputError("--participation and --topologies are both empty, so there is nothing to run.")

    from fedflower.report import write_report
    from fedflower.report.table import Column, Table
    from fedflower.studies.parts import StudyPart
    from fedflower.studies.runner import raise_failures, run_part
    from fedflower.studies.twins import twin_study

    study, folder = twin_study(loaded, shares, graphs, repeats, points), out.expanduser().resolve()
    raise_failures(run_part(study, folder, StudyPart(), nodes, dry_run)[0])
    if not dry_run:
        rows = [
            [found.label, f"{found.client_distance[-1]:.3g}", f"{found.largest_loss_change[-1]:.3g}"]
            for found in study.write_results(folder)
        ]
        headings = ("After the last round", "Client distance", "Largest loss change")
        print(Table([Column(heading, heading) for heading in headings], rows).to_text())
        print(f"Report: {write_report([folder])}")


def _run_and_report(study: "Study", out: Path, nodes: int | None, dry_run: bool, part: str = "1/1") -> None:
    from fedflower.report import write_report
    from fedflower.studies.parts import StudyPart
    from fedflower.studies.runner import has_results, raise_failures, run_part
    from fedflower.studies.stored import load_study

    folder = out.expanduser().resolve()
    failures, has_ended = run_part(study, folder, StudyPart.parse(part), nodes, dry_run)
    if not has_ended and not dry_run:
        print("This part has ended. The last one to end will write the report.")
    if has_ended and has_results(folder):
        print(load_study(folder).summary(), flush=True)
        print(f"Report: {write_report([folder])}")
    raise_failures(failures)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _graphs(text: str) -> list[str]:
    from fedflower.config.files import resolve_paths

    return [resolve_paths({"topology": item}, Path.cwd())["topology"] for item in _items(text)]


def _choices(options: list[str]) -> dict[str, list[Any]]:
    from fedflower.config import canonical_key
    from fedflower.config.files import parse_settings
    from fedflower.studies.tuning import check_choices

    choices: dict[str, list[Any]] = {}
    for option in options:
        name, _, values = option.rpartition("=")
        key = canonical_key(name) or "learning-rate"
        choices.setdefault(key, []).extend(
            parse_settings([f"{key}={item}"])[key] for item in _items(values.strip("[ ]"))
        )
    check_choices(choices, "--tune")
    return choices
