"""`fedflower doctor`."""

from typing import Annotated

import typer


def doctor(
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A model to try, in place of cnn and resnet18-gn.")
    ] = None,
) -> None:
    """Check what this machine can do: its versions, its GPU, the GPU's agreement with the CPU, and its speed.

    It trains on the embedded digits for a few minutes. The exit status is 1 if a check fails.

    \b
    Example:
      fedflower doctor
    """
    from fedflower.launch.checkup import findings
    from fedflower.models.names import BUILT_IN

    has_failed = False
    for finding in findings(model or BUILT_IN):
        verdict = {None: "", True: "ok", False: "FAILED"}[finding.passed]
        print(f"{verdict:<7}{finding.subject}: {finding.text}", flush=True)
        has_failed |= finding.passed is False
    if has_failed:
        raise typer.Exit(1)
