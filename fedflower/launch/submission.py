"""Submit the app with `flwr run`, and follow its log."""

import re
import subprocess
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import TextIO

import tomli_w

from fedflower.base.errors import RunError
from fedflower.config import Scalar
from fedflower.launch.progress import Display
from fedflower.launch.staging import stage_app
from fedflower.launch.superlink import Connection
from fedflower.protocol.events import read_event

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def submit(
    connection: Connection, settings: Mapping[str, Scalar], federation: str, display: Display, log: TextIO | None
) -> None:
    """Returns when every run has ended. An interrupt stops the run on a named SuperLink too."""
    app = stage_app(connection.scratch / "app", {} if connection.private_port else settings)
    config_file = connection.scratch / "run-config.toml"
    config_file.write_text(tomli_w.dumps({**settings, "emit-events": True}), "utf-8")
    command = ["flwr", "run", str(app), connection.name, "--stream", "--run-config", str(config_file)]
    command += ["--federation-config", federation] if federation else []
    connection.wait_until_ready()
    last_lines: deque[str] = deque(maxlen=12)
    run_id = ""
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
            for coloured in process.stdout or ():
                line = _COLOUR.sub("", coloured)
                if event := read_event(line):
                    line = event.prose()
                last_lines.append(line)
                if log:
                    with suppress(OSError):  # on a full disk, the server must live to say so
                        log.write(line)
                        log.flush()
                if not run_id and (started := re.search(r"started run (\d+)", line)):
                    run_id = started[1]
                if event:
                    display.show(event)
                if display.is_done:
                    return
        except KeyboardInterrupt:
            if run_id and not connection.private_port:
                stop = ["flwr", "stop", run_id, connection.name]
                subprocess.run(stop, env=connection.environment, capture_output=True, timeout=60, check=False)
            raise
        finally:
            process.kill()
    what = (
        f"Flower's run {run_id} ended early, or the connection was lost" if run_id else "Flower did not start the run"
    )
    raise RunError(f"{what}. It said:\n{''.join(last_lines).rstrip()}")
