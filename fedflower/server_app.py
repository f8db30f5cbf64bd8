"""The ServerApp: one run, or a queue of runs that share one Flower start."""

import json
import logging
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedflower.base.errors import InputError, RunError
from fedflower.protocol.events import Topic, announce

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    queue: list[Mapping[str, Any]] = [context.run_config]
    if file := context.run_config.get("queue"):
        queue = json.loads(Path(str(file)).read_bytes())
    elif context.run_config.get("resume"):
        queue = [grid.run.override_config]  # the app's defaults must not count as changes to the stored config
    errors = [error for settings in queue if (error := _attempt(grid, settings))]
    if errors:
        _silence_flowers_tracebacks()
        raise RunError(errors[0])  # only an exception makes Flower mark the run as failed


def _silence_flowers_tracebacks() -> None:
    """Flower prints three on its way out, which would bury the message that says it all."""
    threading.excepthook = lambda _: None
    logging.getLogger("flwr").addFilter(lambda record: not record.exc_info and "Traceback" not in record.getMessage())


def _attempt(grid: Grid, settings: Mapping[str, Any]) -> str:
    """Returns the error's message, or nothing."""
    error = ""
    try:
        from fedflower.server.run import run_on_grid

        run_on_grid(grid, settings)
    except (InputError, RunError) as expected:
        error = str(expected)
    except Exception as unexpected:
        traceback.print_exc()
        error = f"{type(unexpected).__name__}: {unexpected}"
    announce(Topic.ERROR, error)
    announce(Topic.END, "failed" if error else "finished")
    return error
