"""The ServerApp: one run, or a queue of runs that share one Flower start."""

import json
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedflower.base.errors import InputError, RunError
from fedflower.base.patches import silence_flowers_tracebacks
from fedflower.protocol.events import RunEnded, emit, emitting_json

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    errors = []
    with emitting_json(context.run_config.get("emit-events") is True):
        for settings in _requests(grid, context):
            emit(ended := _attempt(grid, settings))
            errors += [ended.error] if ended.error else []
    if errors:
        silence_flowers_tracebacks()
        raise RunError(errors[0])  # only an exception makes Flower mark the run as failed


def _requests(grid: Grid, context: Context) -> Iterator[Mapping[str, Any]]:
    if queue := context.run_config.get("queue"):
        # A line is one run's settings, or a list of them. From a named pipe, they come as the command decides on them.
        with open(str(queue), encoding="utf-8") as lines:
            for line in lines:
                yield from content if isinstance(content := json.loads(line), list) else [content]
    elif context.run_config.get("resume"):
        yield grid.run.override_config  # the app's defaults must not count as changes to the stored config
    else:
        yield context.run_config


def _attempt(grid: Grid, settings: Mapping[str, Any]) -> RunEnded:
    try:
        if settings.get("survey"):
            from fedflower.server.survey.serving import serve_survey

            return serve_survey(grid, settings)

        from fedflower.server.run import run_on_grid

        return RunEnded(summary=run_on_grid(grid, settings))
    except (InputError, RunError) as expected:
        return RunEnded(error=str(expected))
    except Exception as unexpected:
        traceback.print_exc()
        return RunEnded(error=f"{type(unexpected).__name__}: {unexpected}")
