"""One Flower start for runs that are decided on one by one. The server reads their settings from a named pipe."""

import json
import os
import queue
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

from fedflower.base.errors import RunError
from fedflower.config import Scalar
from fedflower.launch.progress import Display, RunOutcome
from fedflower.launch.runner import federation_config, mark_if_abandoned
from fedflower.launch.simulation import simulation_runtime
from fedflower.protocol.events import Event

if TYPE_CHECKING:
    from fedflower.experiment.planning import Placement


class _Relay:
    """Stands in for the Display of one endless queue."""

    is_done = False

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[Event | Exception] = queue.SimpleQueue()
        self.show = self.events.put


class Session(ExitStack):
    """Flower starts with the first run, so a session that needs none costs nothing."""

    def __init__(self, placement: "Placement", threads: int, nodes: int | None, log: Path) -> None:
        super().__init__()
        self._federation, self.log = federation_config(placement, threads, nodes), log
        self._relay = _Relay()
        self._pipe: int | None = None

    def start(self) -> Self:
        self.runtime = self.enter_context(simulation_runtime())
        os.mkfifo(pipe := self.runtime.scratch / "queue")
        self._pipe = os.open(pipe, os.O_RDWR)
        self.callback(os.close, self._pipe)
        threading.Thread(target=self._follow, args=[pipe], daemon=True).start()
        return self

    def run(self, settings: Mapping[str, Scalar], display: Display) -> RunOutcome:
        """`display` shows it as the next of its runs. Raises RunError only where Flower itself has ended."""
        if self._pipe is None:
            self.start()
        with open(cast(int, self._pipe), "w", encoding="utf-8", closefd=False) as pipe:
            pipe.write(json.dumps(dict(settings)) + "\n")
        outcome = next(outcome for outcome in display.outcomes if not outcome.ended)
        try:
            while not outcome.ended:
                if isinstance(event := self._relay.events.get(), Exception):
                    self._relay.events.put(event)
                    raise event
                display.show(event)
        except (KeyboardInterrupt, RunError) as error:
            self.close()
            if outcome.folder:
                mark_if_abandoned(outcome.folder, error)
            raise
        return outcome

    def _follow(self, pipe: Path) -> None:
        try:
            with TextIOWrapper(open(self.log, "ab", buffering=0), "utf-8", write_through=True) as log:
                self.runtime.submit({"queue": str(pipe)}, self._federation, cast(Display, self._relay), log)
        except Exception as error:
            self._relay.events.put(error)
