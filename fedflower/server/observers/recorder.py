"""Show each finished round to the observers, and commit the checkpoint."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from typing import Any

from fedflower.protocol.events import RoundEnded, emit, note
from fedflower.runs.checkpoint import Checkpoint, damaged
from fedflower.server.observers.base import FinishedRound, Observer, RunContext
from fedflower.server.observers.best_model import BestModel
from fedflower.server.observers.extra_metrics import ExtraMetrics
from fedflower.server.observers.files import InterimModel, KeptModels, MetricsFile, TensorBoard
from fedflower.server.observers.measures import BytesMoved, Participation, PrivacySpent, RoundClock
from fedflower.server.observers.notes import ClientNotes
from fedflower.server.observers.scores import Scores
from fedflower.server.observers.signals import ClientSignals
from fedflower.server.observers.trackers import Tracker
from fedflower.strategies import Model, RoundResult
from fedflower.strategies.snapshots import unstored_warning
from fedflower.strategies.store.files import sync


def observers_for(run: RunContext) -> list[Observer]:
    config = run.experiment.config
    kinds: list[type[Observer]] = [
        Participation,
        BytesMoved,
        RoundClock,
        PrivacySpent,
        Scores,
        BestModel,
        *[ClientSignals] * (config.dp_level == "none" and not (run.job.traits.is_baseline or config.is_ridge)),
        ClientNotes,
        *[ExtraMetrics] * bool(config.extra_metrics),
        MetricsFile,
        KeptModels,
        InterimModel,
        *[TensorBoard] * config.tensorboard,
        *[Tracker] * (config.tracker != "none"),
    ]
    return [kind(run) for kind in kinds]


def check_observers(checkpoint: Checkpoint) -> None:
    """State that nobody would take up must not vanish with the next checkpoint."""
    if unknown := checkpoint.observers.keys() - {BestModel.stored_as, ClientNotes.stored_as}:
        raise damaged(f"it holds the state of {min(unknown)!r}, which this version of fedflower does not know")


class Recorder:
    def __init__(self, run: RunContext, checkpoint: Checkpoint, snapshot: Callable[[], dict[str, Any]]) -> None:
        """`snapshot` is the strategy's."""
        self.run, self.checkpoint, self._snapshot = run, checkpoint, snapshot
        self.observers = observers_for(run)
        self._states = deepcopy(checkpoint.observers)
        for observer in self.observers:
            observer.state = self._states.setdefault(observer.stored_as, {}) if observer.stored_as else {}
        for observer in self.observers:
            observer.begin()
        self._round_began = self._checkpoint_began = time.perf_counter()
        self._writer = ThreadPoolExecutor(1)
        self._being_written: Future[None] | None = None

    def reason_to_end(self, server_round: int) -> str:
        reasons = (observer.reason_to_end() for observer in self.observers)
        return next(filter(None, reasons), "") if server_round < self.run.experiment.config.num_server_rounds else ""

    def on_client_model(self, server_round: int, client: int, model: Model) -> None:
        for observer in self.observers:
            observer.see_client(server_round, client, model)

    def record(self, result: RoundResult) -> None:
        config, server_round = self.run.experiment.config, result.number
        finished = FinishedRound(result, {"round": server_round, "seconds": 0.0})
        for observer in self.observers:
            finished.line.update(observer.measure(finished))
        now = time.perf_counter()
        finished.line.update(round=server_round, seconds=round(now - self._round_began, 4))
        self._round_began = now
        for observer in self.observers:
            observer.record(finished)
        ending = self.reason_to_end(server_round)
        # The devices of a hidden run repeat no round but the present one.
        is_due = bool(ending) or server_round == config.num_server_rounds or self.run.fleet.roster.is_blind
        self._keep_checkpoint(server_round, is_due)
        counts = {"rounds": config.num_server_rounds, "failed": len(finished.line["failed_clients"])}
        emit(RoundEnded.model_validate(finished.line | counts))

    def close(self) -> None:
        self._writer.shutdown()
        for observer in self.observers:
            observer.close()

    def _keep_checkpoint(self, server_round: int, is_due: bool) -> None:
        """With `checkpoint-seconds`, a thread writes the checkpoint while the next round trains."""
        config = self.run.experiment.config
        if self._being_written:
            self._being_written.result()
            self._being_written = None
            self._release_the_one_before()
        has_waited = time.perf_counter() - self._checkpoint_began >= self.run.fleet.checkpoint_seconds
        if not (is_due or (has_waited and server_round % config.checkpoint_every == 0)):
            return
        self._checkpoint_began = time.perf_counter()
        if is_due or not self.run.fleet.checkpoint_seconds:
            self._take_checkpoint(server_round)
            self.checkpoint.commit(self.run.folder)
            self._release_the_one_before()
        else:
            with self.run.fleet.store.flushing_later() as files:
                self._take_checkpoint(server_round)
            self._being_written = self._writer.submit(_write, self.checkpoint, files, self.run.folder)

    def _take_checkpoint(self, server_round: int) -> None:
        fleet, snapshot = self.run.fleet, self._snapshot()
        if snapshot.get("unstored") and not (self.checkpoint.strategy or {}).get("unstored"):
            note(f"This run could not be resumed. {unstored_warning(snapshot)}")
        for observer in self.observers:
            observer.before_commit()
        changes = {
            "round": server_round,
            "strategy": snapshot,
            "state_rounds": fleet.state_rounds,
            "device_fingerprints": fleet.roster.fingerprints,
            "frozen_holders": sorted(fleet.frozen.holders),
            "observers": {name: state for name, state in self._states.items() if state},
        }
        # pydantic would not copy the changes, and the next round goes on changing them.
        self.checkpoint = self.checkpoint.model_copy(update=deepcopy(changes))
        fleet.checkpoint_taken()

    def _release_the_one_before(self) -> None:
        self.run.fleet.checkpoint_committed()
        for observer in self.observers:
            observer.committed(self.checkpoint.observers.get(observer.stored_as, {}))


def _write(checkpoint: Checkpoint, files: set[Path], folder: Path) -> None:
    sync(files)
    checkpoint.commit(folder)
