"""Flower's SuperLink, closed to the server's other users.

As Flower starts it, whoever reaches the port can start a run or take one's task, and a run's token stands on a command
line that every user can read.
"""

import hmac
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import uvicorn
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.http_logging import get_uvicorn_log_config
from flwr.supercore.logger import console_handler
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
from flwr.superlink.config_loader import SuperLinkLifespanConfig
from flwr.superlink.main import create_app
from flwr.superlink.servicer.runtime.runtime_handlers import acquire_task
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from fedflower.base.errors import InputError
from fedflower.blind.keyring import ROSTER_VARIABLE
from fedflower.fleet import layout
from fedflower.fleet.credential import hash_of
from fedflower.fleet.proxy import DEVICE_ROUTES
from fedflower.fleet.spec import LOOPBACK

_REFUSAL = (
    f"This needs the operator's credential. Set FLWR_HOME to the fleet's {layout.OPERATOR} folder, "
    f"which holds it as {layout.CREDENTIALS}."
)
_LOOK_SECONDS = 1


class OperatorOnly:
    """Flower checks a device's key and a run's token itself. Every other request needs the operator's credential."""

    def __init__(self, app: ASGIApp, expected_hash: str) -> None:
        self._app, self._expected_hash = app, expected_hash

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_allowed = scope["type"] == "lifespan" or self._allows(scope)
        await (self._app if is_allowed else JSONResponse({"detail": _REFUSAL}, 403))(scope, receive, send)

    def _allows(self, scope: Scope) -> bool:
        if scope["path"] in DEVICE_ROUTES or scope["path"].startswith("/v1/runtime/"):
            return True
        token = Headers(scope=scope).get("authorization", "").removeprefix("Bearer ")
        return hmac.compare_digest(hash_of(token.encode()), self._expected_hash)


def serve(operator_hash: Path, flower_options: Sequence[str]) -> None:
    expected_hash = operator_hash.read_text("utf-8-sig", "replace").strip()
    if not re.fullmatch("[0-9a-f]{64}", expected_hash):
        raise InputError(f"{operator_hash} holds no hash. Copy it again from the fleet's {layout.SERVER} folder.")
    sys.argv[1:] = flower_options
    os.environ[ROSTER_VARIABLE] = str(operator_hash.resolve().with_name(layout.ROSTER))  # each run reads it anew
    # Nobody has this secret, so nobody can take a task through the port.
    config = replace(
        _parse_superlink_lifespan_config(), isolation="process", superexec_auth_secret=secrets.token_bytes(32)
    )
    if not config.certificates or not config.enable_supernode_auth:
        raise InputError("A fleet's SuperLink needs its certificates and --enable-supernode-auth.")
    app = create_app(config, SuperLinkLifespan)
    threading.Thread(target=_start_runs, args=(app.state.linkstate_factory, config), daemon=True).start()
    uvicorn.run(
        OperatorOnly(app, expected_hash),
        host=config.host,
        port=config.port,
        log_config=get_uvicorn_log_config(console_handler.level),
        ssl_keyfile=config.ssl_keyfile,
        ssl_certfile=config.ssl_certfile,
    )


def _start_runs(states: Any, config: SuperLinkLifespanConfig) -> None:
    while True:
        time.sleep(_LOOK_SECONDS)
        try:
            taken = acquire_task(AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP]), states.state())
        except Exception:  # a busy database must not leave all later runs pending
            traceback.print_exc(limit=0)
            continue
        if taken.token:
            threading.Thread(target=_run_server_app, args=(taken.token, config), daemon=True).start()


def _run_server_app(token: str, config: SuperLinkLifespanConfig) -> None:
    command = ["flwr-serverapp", f"--runtime-api-address={LOOPBACK}:{config.port}", "--token-file=/dev/stdin"]
    command += [f"--root-certificates={config.ssl_ca_certfile}", f"--parent-pid={os.getpid()}"]
    command += ["--allow-runtime-dependency-installation"] * config.runtime_dependency_install
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(token.encode())
        file.seek(0)
        subprocess.run(command, stdin=file, check=False)
