"""A SuperLink like the one that plain `flwr run` starts, except that it ends with its block."""

import socket
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

from fedflower.launch.environment import flower_environment
from fedflower.launch.simulation import supervised
from tests.support.real_flower import wait_for


@contextmanager
def local_superlink():
    """Yields the environment in which `flwr run` finds it."""
    scratch = Path(tempfile.mkdtemp(prefix="ff-", dir="/tmp"))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (scratch / "config.toml").write_text(
        f'[superlink]\ndefault = "test"\n\n[superlink.test]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    environment = flower_environment() | {
        "FLWR_HOME": str(scratch),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.5",
        "OPENBLAS_NUM_THREADS": "1",
        "no_proxy": "127.0.0.1",
        "RAY_TMPDIR": str(scratch),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }

    def is_listening():
        assert reader.is_alive(), "".join(log)
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1", "--port", str(port)]
    with supervised(command, scratch, environment) as output:
        log = []
        (reader := threading.Thread(target=log.extend, args=[output], daemon=True)).start()
        wait_for(is_listening)
        yield environment
