"""The observer that logs to MLflow or to Weights & Biases. Each finds its server through its own variables."""

import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from fedflower.protocol.events import note
from fedflower.runs.reader import Run
from fedflower.server.observers.base import FinishedRound, Observer, RunContext

_PROJECT = "fedflower"
_CLOSING_SECONDS = 30
Rounds = Iterator[tuple[int, dict[str, float]]]


class Tracker(Observer):
    """It works in a thread of its own, so a tracker that fails or hangs costs the run nothing."""

    def begin(self) -> None:
        self._rounds: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._problems: list[str] = []
        self._thread = threading.Thread(target=self._log, daemon=True)
        self._thread.start()

    def record(self, finished: FinishedRound) -> None:
        numbers = {name: float(value) for name, value in finished.line.items() if isinstance(value, int | float)}
        self._rounds.put((finished.number, numbers))
        self._tell_problems()

    def close(self) -> None:
        self._status = _status_after(sys.exception())  # what ends the run is still being raised
        self._rounds.put(None)
        self._thread.join(_CLOSING_SECONDS)
        self._problems += [f"no answer in {_CLOSING_SECONDS} s"] * self._thread.is_alive()
        self._tell_problems()

    def _log(self) -> None:
        try:
            log_to = {"mlflow": _to_mlflow, "wandb": _to_wandb}[self.config.tracker]
            log_to(self.run, iter(self._rounds.get, None), lambda: self._status)
        except Exception as error:
            self._problems.append(" ".join(f"{type(error).__name__}: {error}".split())[:300])

    def _tell_problems(self) -> None:
        while self._problems:
            note(f"Logging to {self.config.tracker} has failed ({self._problems.pop()}). metrics.jsonl has everything.")


def mark_abandoned(run: Run, error: BaseException) -> None:
    """Mark a run whose server was killed. Weights & Biases sees that for itself, when the heartbeats end."""

    def mark() -> None:
        with suppress(Exception):  # the run has told of a tracker that fails
            from mlflow import MlflowClient

            client = MlflowClient()
            if run_id := _mlflow_run(client, run.info["id"]):
                client.set_terminated(run_id, _status_after(error))

    if run.config.tracker == "mlflow":
        (thread := threading.Thread(target=mark, daemon=True)).start()
        thread.join(_CLOSING_SECONDS)


def _status_after(error: BaseException | None) -> str:
    """The run's status in MLflow's words."""
    return "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"


def _mlflow_run(client: Any, own_id: str) -> str | None:
    experiment = client.get_experiment_by_name(_experiment_name())
    found = client.search_runs([experiment.experiment_id], f"tags.fedflower_id = '{own_id}'")
    return found[0].info.run_id if found else None


def _experiment_name() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)


def _to_mlflow(run: RunContext, rounds: Rounds, status: Callable[[], str]) -> None:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param
    from mlflow.exceptions import MlflowException
    from mlflow.utils.time import get_current_time_millis

    client, name = MlflowClient(), _experiment_name()
    with suppress(MlflowException):  # it exists already
        client.create_experiment(name)
    if (experiment := client.get_experiment_by_name(name)) is None:
        raise LookupError(f"the experiment {name} cannot be created")
    if run_id := _mlflow_run(client, run.job.run_id):
        client.update_run(run_id, "RUNNING")  # or a kill would leave it FINISHED, from before it was extended
    else:
        tags = {"fedflower_id": run.job.run_id}
        run_id = client.create_run(experiment.experiment_id, tags=tags, run_name=run.folder.name).info.run_id
        client.log_batch(run_id, params=[Param(key, str(value)[:500]) for key, value in _settings(run).items()])
    for step, numbers in rounds:
        client.log_batch(
            run_id, [Metric(key, value, get_current_time_millis(), step) for key, value in numbers.items()]
        )
    client.set_terminated(run_id, status())


def _to_wandb(run: RunContext, rounds: Rounds, status: Callable[[], str]) -> None:
    import wandb

    with wandb.init(
        project=os.environ.get("WANDB_PROJECT", _PROJECT),
        name=run.folder.name,
        id=run.job.run_id,
        resume="allow",
        dir=run.folder,
        config=_settings(run),
        reinit="create_new",
        settings=wandb.Settings(console="off", silent=True),  # it would take over the log that the command follows
    ) as tracked:
        tracked.define_metric("*", step_metric="round")
        for _, numbers in rounds:
            tracked.log(numbers)
        tracked.finish(exit_code=int(status() != "FINISHED"))


def _settings(run: RunContext) -> dict[str, Any]:
    return run.experiment.config.deciding_settings(run.job.traits)
