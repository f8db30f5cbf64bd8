"""`fedflower cka`."""

import json
import math
from typing import TYPE_CHECKING, Annotated

import typer

from fedflower.base.text import first_few
from fedflower.cli.options import DatasetOption, JsonOption, ReadingOption, RunArgument

if TYPE_CHECKING:
    from fedflower.analysis.cka_rounds import RoundSimilarity

_LISTED_CLIENTS = 12


def cka(
    folder: RunArgument,
    rounds: Annotated[str, typer.Option(metavar="LIST", help="Such as 20,40.  [default: all kept]")] = "",
    clients: Annotated[str, typer.Option(metavar="LIST", help="Such as 0-4.  [default: all kept]")] = "",
    batches: Annotated[int | None, typer.Option(metavar="N", help="Disjoint batches.  [default: up to 20]")] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="At least 4.  [default: 5 per class, up to 128]")
    ] = None,
    dataset: DatasetOption = None,
    settings: ReadingOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure how alike the clients' and the server's layers are.

    Uses the models that keep-rounds and keep-clients kept, on test images. Heat maps and their numbers go to DIR/cka/.

    \b
    Example:
      fedflower run --set num-clients=10 --set fraction-train=1 --set keep-rounds=10,30 --out runs/kept
      fedflower cka runs/kept
    """
    from rich.console import Console
    from rich.progress import Progress

    from fedflower.config import parse_ranges
    from fedflower.config.files import parse_settings
    from fedflower.runs.reader import load_run

    run = load_run(folder)
    chosen_rounds, chosen_clients = parse_ranges("--rounds", rounds), parse_ranges("--clients", clients)

    from fedflower.analysis.cka_files import summary, write_similarity
    from fedflower.analysis.cka_rounds import compare_kept_models
    from fedflower.base import machine
    from fedflower.training.device import set_up_process

    set_up_process(run.config, machine.cores())
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Comparing", total=None)
        results = compare_kept_models(
            run,
            chosen_rounds,
            clients=chosen_clients,
            batches=batches,
            batch_size=batch_size,
            dataset=dataset,
            settings=parse_settings(settings),
            on_batch=lambda done, total: progress.update(task, completed=done, total=total),
        )
    for similarity in results:
        if similarity.clients:
            write_similarity(run.path / "cka", similarity, max(run.config.kept_rounds))
    if as_json:
        print(json.dumps([summary(similarity) for similarity in results]))
    else:
        first = results[0]
        print(f"Mean CKA over {len(first.layers)} layers, on {first.batches} x {first.batch_size} test images.")
        print(*map(_describe, results), f"Heat maps and numbers: {run.path / 'cka'}", sep="\n")
    if (run.path / "report.html").exists():
        from fedflower.report import write_report

        write_report([run.path])


def _describe(similarity: "RoundSimilarity") -> str:
    heading, absent = f"Round {similarity.round}:", similarity.absent_clients
    if not similarity.clients:
        return f"{heading} no kept client trained in it, so there is nothing to compare."
    text = f"{heading} {_number(similarity.overall)} against the server"
    if len(similarity.clients) > 1:
        text += f", {_number(similarity.among_clients)} among {len(similarity.clients)} clients"
    if undefined := sum(any(map(math.isnan, layer)) for layer in similarity.against_server.T):
        text += f"\n  Undefined for some client, being constant or not finite: {undefined} of the layers"
    if absent:
        text += f"\n  Clients without a model (not sampled, or failed): {first_few(absent, _LISTED_CLIENTS)}"
    return text


def _number(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.4f}"
