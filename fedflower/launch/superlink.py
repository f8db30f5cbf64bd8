"""Carry out a run on a SuperLink that the user's Flower config names."""

import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import tomli_w

from fedflower.config import Scalar
from fedflower.launch.environment import flower_environment
from fedflower.launch.following import Follower
from fedflower.launch.progress import Display
from fedflower.launch.staging import stage_app


def run_on_superlink(name: str, settings: Mapping[str, Scalar], nodes: int | None, display: Display) -> None:
    """Returns when the run has ended. An interrupt stops it on the SuperLink too."""
    with tempfile.TemporaryDirectory(prefix="fedflower-") as scratch:
        app, config_file = stage_app(Path(scratch, "app"), settings), Path(scratch, "run-config.toml")
        config_file.write_text(tomli_w.dumps({**settings, "emit-events": True}), "utf-8")
        command = ["flwr", "run", str(app), name, "--stream", "--run-config", str(config_file)]
        command += ["--federation-config", f"num-supernodes={nodes}"] if nodes else []
        _follow(command, name, Follower(display, None))


def _follow(command: list[str], name: str, follower: Follower) -> None:
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=flower_environment(),
        start_new_session=True,
    ) as process:
        try:
            if follower.follow(process.stdout or ()):
                return
        except KeyboardInterrupt:
            if follower.run_id:
                stop = ["flwr", "stop", follower.run_id, name]
                subprocess.run(stop, env=flower_environment(), capture_output=True, timeout=60, check=False)
            raise
        finally:
            process.kill()
    if follower.run_id:
        raise follower.failure(f"Flower's run {follower.run_id} ended early, or the connection was lost")
    raise follower.failure("Flower did not start the run")
