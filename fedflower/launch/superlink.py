"""Connections to Flower: a simulation runtime, a private SuperLink, or one that the user's Flower config names."""

import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import fedflower
from fedflower.base.errors import RunError
from fedflower.base.plugins import SEARCH_PATH
from fedflower.launch import fork_request, supervisor

REQUEST_FILE = "request.json"

_START_SECONDS = 120
_QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "RAY_USAGE_STATS_ENABLED": "0"}


@dataclass(frozen=True)
class Connection:
    name: str
    environment: dict[str, str]
    scratch: Path
    private_port: int | None = None
    runtime_output: IO[str] | None = None
    """Where there is no SuperLink: all that the simulation runtime prints."""

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.private_port:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.private_port), timeout=1):
                return
            log = (self.scratch / "superlink.log").read_text(errors="replace")
            if time.monotonic() > deadline or "Traceback" in log or "Exit Code" in log:
                raise RunError(f"Flower's SuperLink did not start. Its log ends:\n{log[-1500:]}")
            time.sleep(0.05)


@contextmanager
def named_superlink(name: str) -> Iterator[Connection]:
    with tempfile.TemporaryDirectory(prefix="fedflower-") as scratch:
        yield Connection(name, _environment(), Path(scratch))


@contextmanager
def simulation_runtime(libraries: Sequence[str] = ()) -> Iterator[Connection]:
    """For one submission. Returns while the runtime is still starting, and Ray starts only with the submission.

    `libraries` are imported once for the server and all workers.
    """
    scratch = _new_scratch()
    environment = _private_environment(scratch)
    # The runtime must run this very code, installed or not.
    root = str(Path(fedflower.__file__).parents[1])
    if root != sysconfig.get_path("purelib"):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    environment["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    environment.pop(fork_request.SOCKET_VARIABLE, None)
    command = [sys.executable, "-P", "-m", "fedflower.launch.runtime", str(scratch / REQUEST_FILE), *libraries]
    with _supervised_output(command, scratch, environment) as output:
        yield Connection("runtime", environment, scratch, runtime_output=output)


@contextmanager
def private_superlink() -> Iterator[Connection]:
    """For `flwr run`. Returns while the SuperLink is still starting. Ray starts only once a run is submitted."""
    scratch = _new_scratch()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (scratch / "config.toml").write_text(
        f'[superlink]\ndefault = "private"\n\n[superlink.private]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    environment = _private_environment(scratch) | {
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.5",
    }
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1", "--port", str(port)]
    with open(scratch / "superlink.log", "wb") as log, _supervised(command, scratch, environment, log.fileno()):
        yield Connection("private", environment, scratch, port)


@contextmanager
def _supervised_output(command: list[str], scratch: Path, environment: dict[str, str]) -> Iterator[IO[str]]:
    read_end, write_end = os.pipe()
    # The supervisor holds the read end too. Otherwise, if we were killed, the run would fail on a broken pipe.
    with (
        open(read_end, encoding="utf-8", errors="replace") as output,
        open(write_end, "wb") as our_copy,
        _supervised(command, scratch, environment, write_end, keep_open=[read_end]),
    ):
        our_copy.close()  # so that the output ends if the supervisor dies
        yield output


@contextmanager
def _supervised(
    command: list[str], scratch: Path, environment: dict[str, str], output: int, keep_open: Sequence[int] = ()
) -> Iterator[None]:
    process = subprocess.Popen(
        [sys.executable, "-P", supervisor.__file__, str(scratch), *command],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        env=environment,
        start_new_session=True,
        pass_fds=keep_open,
    )
    assert process.stdin is not None
    try:
        yield
    finally:
        process.stdin.close()
        process.wait()


def _new_scratch() -> Path:
    # Ray puts sockets under here, and their paths are limited to about 100 bytes.
    return Path(tempfile.mkdtemp(prefix="ff-", dir=None if len(tempfile.gettempdir()) < 12 else "/tmp"))


def _private_environment(scratch: Path) -> dict[str, str]:
    environment = _environment() | {
        "FLWR_HOME": str(scratch),
        "OPENBLAS_NUM_THREADS": "1",
        SEARCH_PATH: os.pathsep.join(sys.path),
    }
    environment["no_proxy"] = environment["NO_PROXY"] = ",".join(
        filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
    )
    if not os.environ.get("RAY_ADDRESS"):
        environment |= {
            "RAY_TMPDIR": str(scratch),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback on Linux too
            # Ray would start a worker for each CPU in advance, and we may need fewer, or another environment.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
    return environment


def _environment() -> dict[str, str]:
    # Flower finds its own helper programs on PATH, and the environment may not be activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return {**os.environ, **_QUIET, "PATH": path, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
