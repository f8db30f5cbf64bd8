"""The one way to start a local simulation. It has no SuperLink, and its Ray takes work from no other user."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import IO, TextIO

import fedflower
from fedflower.base.patches import private_ray, uses_own_ray
from fedflower.base.plugins import SEARCH_PATH
from fedflower.config import Scalar
from fedflower.launch import fork_request, supervisor
from fedflower.launch.environment import flower_environment
from fedflower.launch.following import Follower
from fedflower.launch.progress import Display
from fedflower.runs.atomic import write_json

_REQUEST_FILE = "request.json"


@dataclass(frozen=True)
class Runtime:
    """A started `launch/runtime.py`."""

    scratch: Path
    output: IO[str]

    def submit(self, settings: Mapping[str, Scalar], federation: str, display: Display, log: TextIO | None) -> None:
        """Returns when every run has ended. `federation` has the form of `flwr run --federation-config`."""
        request = {"settings": {**settings, "emit-events": True}, "federation": federation}
        write_json(self.scratch / _REQUEST_FILE, request)
        follower = Follower(display, log)
        if not follower.follow(takewhile(lambda line: not line.startswith(supervisor.ENDED), self.output)):
            raise follower.failure("Flower's run ended early")


@contextmanager
def simulation_runtime(libraries: Sequence[str] = (), **variables: str) -> Iterator[Runtime]:
    """A runtime for one submission. It is still starting when this returns, and Ray waits for the submission.

    `libraries` are imported once for the server and all workers, and `variables` join their environment.
    """
    # Only its owner can enter it. Ray puts sockets under here, and their paths are limited to about 100 bytes.
    scratch = Path(tempfile.mkdtemp(prefix="ff-", dir=None if len(tempfile.gettempdir()) < 12 else "/tmp"))
    command = [sys.executable, "-P", "-m", "fedflower.launch.runtime", str(scratch / _REQUEST_FILE), *libraries]
    with supervised(command, scratch, _environment(scratch) | variables) as output:
        yield Runtime(scratch, output)


@contextmanager
def supervised(command: list[str], scratch: Path, environment: dict[str, str]) -> Iterator[IO[str]]:
    """Yields all that `command` prints. Its processes and `scratch` go with the block, or when we are killed."""
    read_end, write_end = os.pipe()
    with open(read_end, encoding="utf-8", errors="replace") as output:
        with open(write_end, "wb") as our_copy:  # closed at once, so that the output ends if the supervisor dies
            process = subprocess.Popen(
                [sys.executable, "-P", supervisor.__file__, str(scratch), *command],
                stdin=subprocess.PIPE,
                stdout=our_copy,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
                pass_fds=[read_end],  # otherwise, if we were killed, the run would fail on a broken pipe
            )
        assert process.stdin is not None
        try:
            yield output
        finally:
            process.stdin.close()
            process.wait()


def _environment(scratch: Path) -> dict[str, str]:
    environment = flower_environment() | {
        "FLWR_HOME": str(scratch),
        "OPENBLAS_NUM_THREADS": "1",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        SEARCH_PATH: os.pathsep.join(sys.path),
    }
    environment.pop(fork_request.SOCKET_VARIABLE, None)
    environment["no_proxy"] = environment["NO_PROXY"] = ",".join(
        filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
    )
    # The runtime must run this very code, installed or not.
    root = str(Path(fedflower.__file__).parents[1])
    if root != sysconfig.get_path("purelib"):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    if uses_own_ray():
        environment |= private_ray() | {
            "RAY_TMPDIR": str(scratch),
            # Ray would start a worker for each CPU in advance, and we may need fewer, or another environment.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
    return environment
