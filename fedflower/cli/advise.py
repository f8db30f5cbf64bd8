"""`fedflower advise`."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedflower.cli.options import JsonOption

if TYPE_CHECKING:
    from fedflower.theory import Advice, Constants, Option, Training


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
) -> None:
    """Rank FedAvg and the gossip graphs for a fleet, by the stability theory.

    \b
    Example:
      fedflower advise --clients 500 --connections 10 --server-factor 4
    """
    from fedflower import theory

    sizes = _given(clients=clients, rounds=rounds, local_steps=local_steps, samples=samples)
    loss = _given(smoothness=smoothness, noise=noise, lipschitz=lipschitz, loss_ceiling=loss_ceiling)
    training = theory.Training(**{"clients": 100, **(_sizes_of(from_run) if from_run else {}), **sizes})
    constants = theory.Constants(**loss, **_given(c=c))
    if from_run:
        from fedflower.analysis.constants import estimate_constants

        constants = replace(estimate_constants(from_run.expanduser()), **loss, **_given(c=c))
        caveat = "Estimates from a run are lower estimates of suprema, so the bounds are only indicative."
    elif len(loss) < 4:
        caveat = "Constants that you did not give are placeholders: --from-run DIR estimates them on your data."
    else:
        caveat = "The constants are as you gave them."
    advice = theory.advise(training, connections, server_factor, constants)

    if as_json:
        options = [_summary(option) for option in advice.options]
        inputs = {"training": asdict(training), "constants": asdict(constants), "caveat": caveat}
        print(json.dumps({**asdict(advice), "options": options, **inputs}, indent=2))
    else:
        _print_advice(advice, training, constants, caveat)


def _given(**values: float | None) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _sizes_of(folder: Path) -> dict[str, int]:
    from fedflower.runs.reader import load_run

    run = load_run(folder)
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


def _print_advice(advice: "Advice", training: "Training", constants: "Constants", caveat: str) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table("#", "Option", "Connections", "Excess risk", "Gap bound", box=box.SIMPLE_HEAD, pad_edge=False)
    fitting = [option for option in advice.options if option.fits]
    for rank, option in enumerate(fitting, start=1):
        bound = f"{option.bound.closed:.3g}" + " (vacuous)" * option.bound.vacuous
        table.add_row(str(rank), option.name, str(option.connections), f"~{option.excess_risk:.3g}", bound)

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(advice.verdict, style="bold")
    console.print(table)
    for rank, option in enumerate(advice.options, start=1):
        label = f"{rank}." if option.fits else f"Not {option.name}:"
        console.print(f"{label} {'; '.join(option.reasons)}")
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
