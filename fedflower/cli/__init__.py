"""The `fedflower` command. Each command imports what it needs when it runs, so that --help is instant."""

import gc
import io
import signal
import sys
from collections.abc import Callable

import typer

from fedflower.base.errors import InputError, RunError
from fedflower.cli import (
    advise,
    check,
    cka,
    doctor,
    evaluate,
    fleet,
    keys,
    overview,
    partition,
    plan,
    presets,
    recommend,
    report,
    run,
    site,
    studies,
    topology,
)

# With Python's default of 700, importing PyTorch spends a quarter of its time looking for garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000

# Otherwise typer escapes brackets for rich even in plain help, and prints the backslashes.
typer.core.HAS_RICH = False

app = typer.Typer(
    cls=overview.CommandsByJob,
    callback=overview.options,
    epilog="`fedflower run` alone trains a first model. `fedflower COMMAND --help` shows options and an example.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
)
_JOBS: dict[str, list[Callable[..., None]]] = {
    "Look at your data and decide": [
        recommend.recommend,
        recommend.audit,
        partition.partition,
        topology.topology,
        advise.advise,
    ],
    "Train": [run.run, run.resume, plan.plan],
    "Compare methods": [studies.compare, studies.sweep, check.check, studies.stability, cka.cka],
    "Use a finished run": [report.report, evaluate.evaluate, evaluate.predict, evaluate.export],
    "Look things up": [presets.presets, keys.keys, doctor.doctor],
}
for job, commands in _JOBS.items():
    for command in commands:
        app.command(rich_help_panel=job)(command)
app.add_typer(fleet.app, name="fleet", rich_help_panel="Work with real devices")
app.add_typer(site.app, name="site", rich_help_panel="Work with real devices")


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal's encoding may lack the letters of a name
    try:
        app()
    except (InputError, RunError, OSError) as error:
        print(f"Error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as leaving:
        # typer turns Ctrl-C into a silent exit, but the interrupt may carry a note on how to go on.
        cause: BaseException | None = leaving
        while cause is not None and not isinstance(cause, KeyboardInterrupt):
            cause = cause.__context__
        if cause is not None:
            print("Stopped.", *getattr(cause, "__notes__", ()), file=sys.stderr)
        raise
