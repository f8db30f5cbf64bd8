"""One Flower start for all tests that only need runs. It reads their settings from a named pipe, as they come."""

import json
import os
import queue
import threading
from contextlib import ExitStack

from fedflower.experiment.planning import Placement
from fedflower.launch.progress import Display
from fedflower.launch.runner import federation_config
from fedflower.launch.submission import submit
from fedflower.launch.superlink import simulation_runtime


class _Follower:
    """Stands in for the Display of one long queue, and hands each event to the current one."""

    is_done = False

    def __init__(self):
        self.events = queue.Queue()
        self.show = self.events.put


class SharedFlower(ExitStack):
    NODES, WORKERS = 3, 2

    def __init__(self, folder):
        super().__init__()
        self.log, self._follower = folder / "flower.log", _Follower()
        self.connection = self.enter_context(simulation_runtime())
        os.mkfifo(pipe := self.connection.scratch / "queue")
        self._pipe = self.enter_context(open(os.open(pipe, os.O_RDWR), "w", buffering=1))  # noqa: SIM115
        threading.Thread(target=self._follow, args=[pipe], daemon=True).start()

    def run_all(self, folder, runs):
        """`runs` maps a name to its settings. The name is also the run's folder, unless they give one."""
        folder.mkdir(exist_ok=True)
        display = Display(list(map(str, runs)), quiet=True)
        for name, settings in runs.items():
            self._pipe.write(json.dumps({"output-dir": str(folder / str(name)), **settings}) + "\n")
            outcome = display.outcomes[list(runs).index(name)]
            while not outcome.ended:
                event = self._follower.events.get(timeout=600)
                if isinstance(event, Exception):
                    self._follower.events.put(event)
                    raise event
                display.show(event)
        return dict(zip(runs, display.outcomes, strict=True))

    def _follow(self, pipe):
        federation = federation_config(Placement(self.WORKERS, 0, 0, self.WORKERS), 1, self.NODES)
        try:
            with open(self.log, "w") as log:
                submit(self.connection, {"queue": str(pipe)}, federation, self._follower, log)
        except Exception as error:
            self._follower.events.put(error)
