"""Hand a message to the device's trainer, and start one if need be.

Plain `flower-supernode` starts a new ClientApp process for every message, so this module must stay quick to import.
"""

import json
import os
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from flwr.app import MessageType, RecordDict, UserConfig

from fedflower.client import wire
from fedflower.client.deadline import GRACE_SECONDS

IDLE_KEY, IDLE_SECONDS = "keep-warm-seconds", 600.0
_GREETING_SECONDS = 20.0
_START_SECONDS = 600.0  # for PyTorch's import on a small board
_SPARE_SECONDS = 15.0
_CLIENT_TIMEOUT = 3600.0  # the key's default; importing the config would slow every message
_QUERY_SECONDS = 6 * 3600.0  # the first one decodes the device's images
_MAX_ADDRESS_BYTES = 100
_START = "import sys; sys.path[:] = sys.argv[2:]; from fedflower.client.warm_trainer import main; main()"


class TrainerError(Exception):
    """The message has no answer. The next one gets a new trainer."""


def idle_seconds(node_config: dict[str, Any]) -> float | None:
    """The result is None where the node's value is not a number of seconds."""
    value = node_config.get(IDLE_KEY, IDLE_SECONDS)
    return float(value) if type(value) in (int, float) and 0 <= value <= 1e7 else None


def private_folder() -> Path:
    """A folder that only this user can enter."""
    folder = Path(tempfile.gettempdir(), f"fedflower-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a folder of this user alone")
    return folder


class WarmTrainer:
    """A SuperNode has one trainer at a time, and a trainer serves one run. OSError means that it can have none."""

    def __init__(
        self, run: int, node: int, node_config: UserConfig, supervisor: int, approved: dict[str, Any] | None = None
    ) -> None:
        """It ends with the process `supervisor`. With `approved`, it imports only the plug-ins pinned there."""
        self._node_config, self._supervisor, self._approved = dict(node_config), supervisor, approved
        self._address = private_folder() / f"{supervisor}-{node:x}"
        self._card = self._address.with_suffix(".json")
        if len(bytes(self._address)) > _MAX_ADDRESS_BYTES:
            raise OSError(f"{self._address} is too long for a socket; set TMPDIR to a shorter path")
        self._identity = [run, sys.executable, os.getcwd(), list(map(str, sys.path)), approved]

    def answer(self, kind: str, content: RecordDict) -> RecordDict:
        timeout = _QUERY_SECONDS if kind == MessageType.QUERY else _client_timeout(content)
        began = time.monotonic()
        try:
            # The trainer keeps `timeout` itself. The limit here is for one that is frozen.
            connection, spare = self._greet(_GREETING_SECONDS) if self._is_ours() else None, _SPARE_SECONDS
            if connection is None:
                self._start()
                connection, spare = self._greet(_START_SECONDS), _START_SECONDS
            if connection is None:
                raise ConnectionError
            with connection:
                connection.settimeout(timeout + GRACE_SECONDS + spare)
                began = time.monotonic()
                wire.send(connection, {"kind": kind, "node-config": self._node_config}, content)
                header, reply = wire.receive(connection)
        except (ConnectionError, TimeoutError):
            self.stop()
            if time.monotonic() - began > timeout:
                raise TrainerError(f"exceeded client-timeout = {timeout:g} s") from None
            raise TrainerError("crashed: its trainer ended, perhaps for lack of memory; see the device's log") from None
        if header["error"]:
            raise TrainerError(header["error"])
        return reply

    def dismiss(self) -> None:
        if self._is_ours():
            self.stop()

    def stop(self) -> None:
        import psutil

        if pid := self._read_card().get("pid"):
            with suppress(psutil.Error, ProcessLookupError):
                # The id may have passed to another program since the card was written.
                if any(self._address.name in word for word in psutil.Process(pid).cmdline()):
                    os.killpg(pid, signal.SIGKILL)
        self._address.unlink(missing_ok=True)
        self._card.unlink(missing_ok=True)

    def _read_card(self) -> dict[str, Any]:
        try:
            return json.loads(self._card.read_bytes())
        except (OSError, ValueError):
            return {}

    def _is_ours(self) -> bool:
        return self._read_card().get("identity") == self._identity

    def _greet(self, seconds: float) -> socket.socket | None:
        """The result is None if the trainer is gone, frozen, or still busy for a ClientApp that was killed."""
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(seconds)
        try:
            connection.connect(str(self._address))
            wire.receive(connection)
        except OSError:
            connection.close()
            return None
        return connection

    def _start(self) -> None:
        self.stop()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._address))
            listener.listen()
            start = {
                "listener": listener.fileno(),
                "files": [str(self._address), str(self._card)],
                "supervisor": self._supervisor,
                "idle-seconds": idle_seconds(self._node_config) or _GREETING_SECONDS,
                "approved": self._approved,
            }
            command = [sys.executable, "-c", _START, json.dumps(start), *map(str, sys.path)]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[listener.fileno()], start_new_session=True
            )
        self._card.write_text(json.dumps({"pid": process.pid, "identity": self._identity}))


def _client_timeout(content: RecordDict) -> float:
    return float(json.loads(str(content["config"]["job"]))["settings"].get("client-timeout", _CLIENT_TIMEOUT))
