"""The environment of the Flower programs that fedflower starts."""

import os
import sysconfig

_QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "RAY_USAGE_STATS_ENABLED": "0"}


def flower_environment() -> dict[str, str]:
    # Flower finds its own helper programs on PATH, and the environment may not be activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return {**os.environ, **_QUIET, "PATH": path, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
