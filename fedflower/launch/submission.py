"""Hand the app's settings to Flower, and follow its log."""

import re
import subprocess
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import TextIO

import tomli_w

from fedflower.base.errors import RunError
from fedflower.config import Scalar
from fedflower.launch import supervisor
from fedflower.launch.progress import Display
from fedflower.launch.staging import stage_app
from fedflower.launch.superlink import REQUEST_FILE, Connection
from fedflower.protocol.events import read_event
from fedflower.runs.atomic import write_json

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class _Follower:
    """Passes Flower's output on to a log, and the events in it to a display."""

    def __init__(self, display: Display, log: TextIO | None) -> None:
        self.display, self.log = display, log
        self.run_id = ""
        self._last_lines: deque[str] = deque(maxlen=12)

    def follow(self, lines: Iterable[str]) -> bool:
        """Whether every run has ended before the lines did."""
        for coloured in lines:
            line = _COLOUR.sub("", coloured)
            if event := read_event(line):
                line = event.prose()
            self._last_lines.append(line)
            if self.log:
                with suppress(OSError):  # on a full disk, the server must live to say so
                    self.log.write(line)
                    self.log.flush()
            if not self.run_id and (started := re.search(r"started run (\d+)", line)):
                self.run_id = started[1]
            if event:
                self.display.show(event)
            if self.display.is_done:
                return True
        return False

    def failure(self, what: str) -> RunError:
        return RunError(f"{what}. It said:\n{''.join(self._last_lines).rstrip()}")


def submit(
    connection: Connection, settings: Mapping[str, Scalar], federation: str, display: Display, log: TextIO | None
) -> None:
    """Returns when every run has ended. An interrupt stops the run on a named SuperLink too."""
    follower, settings = _Follower(display, log), {**settings, "emit-events": True}
    if connection.runtime_output is None:
        _through_flwr_run(connection, settings, federation, follower)
        return
    write_json(connection.scratch / REQUEST_FILE, {"settings": settings, "federation": federation})
    if not follower.follow(takewhile(lambda line: not line.startswith(supervisor.ENDED), connection.runtime_output)):
        raise follower.failure("Flower's run ended early")


def _through_flwr_run(
    connection: Connection, settings: Mapping[str, Scalar], federation: str, follower: _Follower
) -> None:
    app = stage_app(connection.scratch / "app", {} if connection.private_port else settings)
    config_file = connection.scratch / "run-config.toml"
    config_file.write_text(tomli_w.dumps(settings), "utf-8")
    command = ["flwr", "run", str(app), connection.name, "--stream", "--run-config", str(config_file)]
    command += ["--federation-config", federation] if federation else []
    connection.wait_until_ready()
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=connection.environment,
        start_new_session=True,
    ) as process:
        try:
            if follower.follow(process.stdout or ()):
                return
        except KeyboardInterrupt:
            if follower.run_id and not connection.private_port:
                stop = ["flwr", "stop", follower.run_id, connection.name]
                subprocess.run(stop, env=connection.environment, capture_output=True, timeout=60, check=False)
            raise
        finally:
            process.kill()
    if follower.run_id:
        raise follower.failure(f"Flower's run {follower.run_id} ended early, or the connection was lost")
    raise follower.failure("Flower did not start the run")
