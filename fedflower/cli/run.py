"""`fedflower run` and `fedflower resume`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedflower.cli.options import ConfigArgument, NodesOption, RunArgument, SetOption, SuperLinkOption

if TYPE_CHECKING:
    from fedflower.launch.progress import RunOutcome


def run(
    config: ConfigArgument = None,
    settings: SetOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. By default a new one in runs/.")
    ] = None,
    nodes: NodesOption = None,
    superlink: SuperLinkOption = None,
) -> None:
    """Train one model, simulated on this machine or on real devices.

    With no options: FedAvg over 100 non-IID clients, on the embedded digits.

    \b
    Example:
      fedflower run --set strategy=gossip --set topology=ring
    """
    from fedflower.base.errors import InputError
    from fedflower.config.files import load_config
    from fedflower.launch.runner import run_one

    loaded = load_config(config, settings, remote=bool(superlink))
    if loaded.resume:
        raise InputError("The key `resume` is for plain `flwr run`. Here, use `fedflower resume DIR`.")
    _summarise(run_one(loaded.replace(output_dir=str(out)) if out else loaded, nodes, superlink))


def resume(
    folder: RunArgument,
    rounds: Annotated[int | None, typer.Option(min=1, metavar="N", help="Extend the run to N rounds in all.")] = None,
    settings: SetOption = None,
    nodes: NodesOption = None,
    superlink: SuperLinkOption = None,
) -> None:
    """Continue a run from its last checkpoint, or extend it.

    --set changes only how the run is carried out, such as its quorum or timeouts. With --superlink, DIR is a path
    on the SuperLink's machine.

    \b
    Example:
      fedflower resume runs/first --rounds 100
    """
    from fedflower.config.files import parse_settings, resolve_paths
    from fedflower.launch.runner import run_one
    from fedflower.runs.resuming import plan_resumption

    request = {**resolve_paths(parse_settings(settings), Path.cwd(), bool(superlink)), "resume": str(folder)}
    if rounds:
        request["resume-rounds"] = rounds
    if not superlink and (resumption := plan_resumption(request)).is_complete:
        print(
            f"{resumption.run.path} has finished all its {resumption.checkpoint.round} rounds. --rounds N extends it."
        )
        return
    _summarise(run_one(request, nodes, superlink))


def _summarise(outcome: "RunOutcome") -> None:
    print(*outcome.summary, f"Run folder: {outcome.folder}", sep="\n")
