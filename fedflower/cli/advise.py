"""`fedflower advise`."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedflower.base.errors import InputError
from fedflower.cli.options import JsonOption

if TYPE_CHECKING:
    from fedflower.clock.links import LinkTable
    from fedflower.runs.reader import Run
    from fedflower.theory import Advice, Constants, Option, Training

_RESNET_18_BYTES, _BATCH = 44_700_000, 50


def advise(
    clients: Annotated[int | None, typer.Option(metavar="M", help="Clients in the fleet.  [default: 100]")] = None,
    connections: Annotated[int, typer.Option(metavar="N", help="Connections that one client sustains.")] = 8,
    server_factor: Annotated[
        float, typer.Option(metavar="RHO", help="The server's bandwidth, as a multiple of a client's; 0 is no server.")
    ] = 1.0,
    from_run: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Take the sizes from this run, and estimate the constants on it.")
    ] = None,
    rounds: Annotated[int | None, typer.Option(metavar="T", help="Rounds.  [default: 1000]")] = None,
    local_steps: Annotated[int | None, typer.Option(metavar="K", help="Steps per round.  [default: 50]")] = None,
    samples: Annotated[int | None, typer.Option(metavar="S", help="Images per client.  [default: 500]")] = None,
    smoothness: Annotated[float | None, typer.Option(metavar="L", help="Of the loss.  [default: 1]")] = None,
    noise: Annotated[float | None, typer.Option(metavar="SIGMA", help="Of the gradients.  [default: 1]")] = None,
    lipschitz: Annotated[float | None, typer.Option(metavar="G", help="Largest gradient norm.  [default: 1]")] = None,
    loss_ceiling: Annotated[float | None, typer.Option(metavar="U", help="Largest loss.  [default: 2.3]")] = None,
    c: Annotated[float | None, typer.Option("--c", help="Step size times L, below 1.  [default: 0.5]")] = None,
    as_json: JsonOption = False,
    links: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Link speeds. They give the server factor, and a round's time.")
    ] = None,
    model_mb: Annotated[
        float | None, typer.Option(metavar="MB", help="The model's size, for --links.  [default: 44.7, a ResNet-18]")
    ] = None,
) -> None:
    """Rank FedAvg and the gossip graphs for a fleet, by the stability theory.

    \b
    Example:
      fedflower advise --clients 500 --connections 10 --server-factor 4
    """
    from fedflower import theory
    from fedflower.clock.links import LinkTable
    from fedflower.runs.reader import load_run
    from fedflower.theory.on_links import round_seconds, server_factor_of

    sizes = _given(clients=clients, rounds=rounds, local_steps=local_steps, samples=samples)
    loss = _given(smoothness=smoothness, noise=noise, lipschitz=lipschitz, loss_ceiling=loss_ceiling)
    run = load_run(from_run) if from_run else None
    table = LinkTable.read(links) if links else None
    listed = {"clients": len(table.sites)} if table and table.is_whole_fleet else {}
    training = theory.Training(**{"clients": 100, **listed, **(_sizes_of(run) if run else {}), **sizes})
    if table and server_factor != 1:
        raise InputError("--links gives the server's bandwidth. Leave out --server-factor.")
    if model_mb is not None and not (table and 0 < model_mb < 1e6):
        raise InputError("--model-mb must be a number above 0, and needs --links.")
    constants = theory.Constants(**loss, **_given(c=c))
    if from_run:
        from fedflower.analysis.constants import estimate_constants

        constants = replace(estimate_constants(from_run.expanduser()), **loss, **_given(c=c))
        caveat = "Estimates from a run are lower estimates of suprema, so the bounds are only indicative."
    elif len(loss) < 4:
        caveat = "Constants that you did not give are placeholders: --from-run DIR estimates them on your data."
    else:
        caveat = "The constants are as you gave them."
    fleet = table and table.resolve(_names(table, run, training.clients))
    advice = theory.advise(training, connections, server_factor_of(fleet) if fleet else server_factor, constants)
    seconds = {}
    if fleet:
        size = round(1e6 * model_mb) if model_mb else 4 * run.info["parameters"] if run else _RESNET_18_BYTES
        images = training.local_steps * min(training.samples, run.config.batch_size if run else _BATCH)
        seconds = {option.name: round_seconds(option, fleet, size, images) for option in advice.options}
        caveat += (
            f" The server's link is worth {server_factor_of(fleet):.3g} median clients'. A round's time is for a model "
            f"of {size / 1e6:.3g} MB and {images:,} images per client, with gossip through the server as it is "
            f"deployed."
        ) + "".join(f" {note}" for note in fleet.notes)

    if as_json:
        options = [
            _summary(option) | ({"round_seconds": seconds[option.name]} if seconds else {}) for option in advice.options
        ]
        inputs = {"training": asdict(training), "constants": asdict(constants), "caveat": caveat}
        print(json.dumps({**asdict(advice), "options": options, **inputs}, indent=2))
    else:
        _print_advice(advice, training, constants, caveat, seconds)


def _given(**values: float | None) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _names(table: "LinkTable", run: "Run | None", clients: int) -> list[str]:
    """Without a run, the table's sites are the first clients."""
    names = run.info.get("client_names", []) if run else table.sites
    return [*names, *[""] * clients][:clients]


def _sizes_of(run: "Run") -> dict[str, int]:
    config = run.config
    sizes = {"clients": config.num_clients, "rounds": config.num_server_rounds}
    counts = [len(rows) for rows in run.partition or () if rows]
    if samples := round(sum(counts) / len(counts)) if counts else config.samples_per_client:
        sizes |= {
            "samples": samples,
            "local_steps": config.local_steps or config.local_epochs * math.ceil(samples / config.batch_size),
        }
    return sizes


def _summary(option: "Option") -> dict[str, Any]:
    bound = option.bound
    return {**asdict(option), "bound": bound.closed, "tau0": bound.tau0, "vacuous": bound.vacuous}


def _print_advice(
    advice: "Advice", training: "Training", constants: "Constants", caveat: str, seconds: dict[str, float]
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from fedflower.base.machine import in_time

    table = Table("#", "Option", "Connections", "Excess risk", "Gap bound", box=box.SIMPLE_HEAD, pad_edge=False)
    times = {name: [in_time(time)] for name, time in seconds.items()}
    if times:
        table.add_column("A round")
    fitting = [option for option in advice.options if option.fits]
    for rank, option in enumerate(fitting, start=1):
        bound = f"{option.bound.closed:.3g}" + " (vacuous)" * option.bound.vacuous
        table.add_row(
            str(rank),
            option.name,
            str(option.connections),
            f"~{option.excess_risk:.3g}",
            bound,
            *times.get(option.name, []),
        )

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(advice.verdict, style="bold")
    console.print(table)
    for rank, option in enumerate(advice.options, start=1):
        label = f"{rank}." if option.fits else f"Not {option.name}:"
        slowly = [] if option.fits else [f"a round would take {time}" for time in times.get(option.name, [])]
        console.print(f"{label} {'; '.join([*option.reasons, *slowly])}")
    settings = {**fitting[0].settings, "num-clients": training.clients}
    command = " ".join(f"--set {key}={value}" for key, value in settings.items())
    console.print(f"\nTo run the first: fedflower run {command}\n", soft_wrap=True)
    console.print(
        f"With m = {training.clients}, T = {training.rounds}, K = {training.local_steps}, S = {training.samples}, "
        f"L = {constants.smoothness:.3g}, sigma = {constants.noise:.3g}, G = {constants.lipschitz:.3g}, "
        f"U = {constants.loss_ceiling:.3g} and c = {constants.c:.3g}. {caveat}"
    )
    if any(option.bound.vacuous for option in fitting):
        console.print("A vacuous bound exceeds the largest loss U, so it guarantees nothing.")
