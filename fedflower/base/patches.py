"""Every change that fedflower makes to Flower and Ray while they run. Each fails if what it changes is gone."""

import logging
import os
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fedflower.base.errors import RunError

_RUNTIME = "flwr.server.superlink.fleet.vce.vce_api"
_ACTORS = "flwr.simulation.ray_transport.ray_actor"
_BACKEND = "flwr.server.superlink.fleet.vce.backend.raybackend:RayBackend"
WORKER = "worker"
"""A message with this record goes to the Ray worker that has its "number"."""
_MOST_WORKERS = 4096
_FLOAT32_ERROR = 1e-6


def find(target: str) -> Any:
    """The object `module:name` of a dependency, which is no part of its public interface."""
    try:
        return resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise RunError(
            f"fedflower needs {target}, which is gone ({error}). Install the versions of Flower and Ray that it pins."
        ) from error


def _replace(owner: str, name: str, replacement_for: Callable[[Any], Any]) -> None:
    original = find(f"{owner}{'.' if ':' in owner else ':'}{name}")
    setattr(find(owner), name, replacement_for(original))


def uses_own_ray() -> bool:
    """Whether a simulation starts Ray. Otherwise it joins the user's cluster, under that cluster's rules."""
    return os.environ.get("RAY_ADDRESS", "") in ("", "local")


def private_ray() -> dict[str, str]:
    """Variables under which a new Ray serves only this machine, and there only whoever has its new token."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback on Linux too
    }


def mend_the_simulation() -> None:
    """Flower imports the ClientApp before it imports Ray. Outside a simulation, this does nothing."""
    if "flwr.simulation.app" not in sys.modules:
        return
    # Under plain `flwr run`. There, Ray also joins a cluster that `ray start` has left word of.
    started = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray", "ray_current_cluster")
    is_settled = "ray" in sys.modules or "RAY_AUTH_MODE" in os.environ or os.path.exists(started)
    if uses_own_ray() and not is_settled:
        os.environ.update(private_ray())

    # Flower keeps handing messages to a dead worker.
    find(f"{_ACTORS}:ClientAppActor._default_options").update(max_restarts=-1, max_task_retries=1)
    retries = find(f"{_ACTORS}:ClientAppActor.__ray_metadata__.method_meta.max_task_retries")
    retries["terminate"] = 0  # or Ray warns at every shutdown

    # It drives each worker from a thread, and Python's default pool has at most min(32, cores + 4) of them.
    _replace(_RUNTIME, "ThreadPoolExecutor", lambda pool: partial(pool, max_workers=_MOST_WORKERS))

    # A GPU share of 0.2 reaches it as 0.200000003, of which only four fit in a GPU.
    def pool_size(flowers: Callable[..., int], client_resources: dict[str, int | float]) -> int:
        return flowers({**client_resources, "num_gpus": client_resources.get("num_gpus", 0) * (1 - _FLOAT32_ERROR)})

    _replace(_ACTORS, "pool_size_from_resources", lambda flowers: partial(pool_size, flowers))

    # It hands a message to any idle worker, but models that stay between rounds are in a certain one.
    _replace(_BACKEND, "build", _numbering_the_workers)
    _replace(_BACKEND, "process_message", _to_a_numbered_worker)


def _numbering_the_workers(flowers: Callable[..., None]) -> Callable[..., None]:
    def build(backend: Any, *arguments: Any) -> None:
        flowers(backend, *arguments)
        backend.numbered_workers = list(backend.pool.pool)

    return build


def _to_a_numbered_worker(flowers: Callable[..., Any]) -> Callable[..., Any]:
    def process_message(backend: Any, message: Any, context: Any) -> Any:
        if not message.has_content() or WORKER not in message.content:
            return flowers(backend, message, context)
        worker = backend.numbered_workers[message.content[WORKER]["number"]]
        return find("ray:get")(worker.run.remote(backend.app_fn, message, "", context))[1:]

    return process_message


class _StopOrMessage:
    """Stands in for the event on which Flower's dispatcher sleeps."""

    def __init__(self, stop: threading.Event, pushed: threading.Event) -> None:
        self.is_set, self._pushed = stop.is_set, pushed

    def wait(self, seconds: float) -> None:
        self._pushed.wait(seconds)
        self._pushed.clear()


def dispatch_without_delay() -> None:
    """Flower's simulation looks for new messages ten times a second. This wakes it as soon as there is one."""
    pushed = threading.Event()

    def waking(store: Callable[..., Any]) -> Callable[..., Any]:
        def store_and_wake(*arguments: Any, **options: Any) -> Any:
            try:
                return store(*arguments, **options)
            finally:
                pushed.set()

        return store_and_wake

    def woken(dispatch: Callable[..., None]) -> Callable[..., None]:
        return lambda state, queue, nodes, stop: dispatch(state, queue, nodes, _StopOrMessage(stop, pushed))

    _replace("flwr.server.superlink.linkstate.in_memory_linkstate:InMemoryLinkState", "store_message_ins", waking)
    _replace(_RUNTIME, "add_messages_to_queue", woken)


def start_ray(resources: dict[str, Any], worker_script: str | None) -> None:
    """Start a `private_ray` without the autoscaler and the dashboard. Flower then uses it as it is.

    Ray runs `worker_script`, if there is one, in place of its own script that starts a worker.
    """
    import ray

    if not find("ray._private.authentication.authentication_utils:is_token_auth_enabled")():
        raise RunError(f"Ray {ray.__version__} would not ask for its token, so any local user could give it work.")
    changes = {"no_monitor": True, **({"setup_worker_path": worker_script} if worker_script else {})}
    _replace("ray._private.parameter", "RayParams", lambda parameters: partial(parameters, **changes))
    _replace("ray._private.node:Node", "start_api_server", lambda _: lambda *_, **__: None)
    ray.init(**resources, include_dashboard=False, logging_level=logging.WARNING)


def silence_flowers_tracebacks() -> None:
    """Flower prints three on its way out, which would bury the message that says it all."""
    threading.excepthook = lambda _: None
    logger = find("flwr.supercore.logger:FLOWER_LOGGER")
    logger.addFilter(lambda record: not record.exc_info and "Traceback" not in record.getMessage())
