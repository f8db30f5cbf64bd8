"""The process that carries out a local simulation: Flower's Simulation Runtime, with the two apps and Ray.

It takes the place of a SuperLink and its `flwr-simulation`, whose port would let any local user start a run. It does
its imports while the command checks the run, and then waits for a request in its private scratch folder.
Usage: python -m fedflower.launch.runtime REQUEST_FILE [MODULE_TO_IMPORT...]
"""

import gc
import json
import logging
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

from fedflower.base import patches
from fedflower.launch import fork_request
from fedflower.launch.fork_server import can_fork, start_fork_server

_NEEDED = ("flwr.simulation", "fedflower.server.run", "fedflower.client.handlers")


def serve(request_file: Path, libraries: list[str]) -> None:
    gc.disable()  # importing spends a quarter of its time looking for garbage among objects that all stay
    for module in (*_NEEDED, *libraries):
        import_module(module)
    gc.freeze()
    gc.enable()
    forks = patches.uses_own_ray() and can_fork()
    if forks:  # before Ray is imported, since it reads a worker's environment then
        start_fork_server(request_file.with_name("fork"))

    from flwr.app import Context, RecordDict
    from flwr.supercore.telemetry import EventType

    from fedflower import client_app, server_app

    patches.dispatch_without_delay()
    while not request_file.exists():
        time.sleep(0.01)
    request = json.loads(request_file.read_bytes())
    options = dict(option.split("=") for option in request["federation"].split())
    print("Starting Flower Simulation", flush=True)
    if patches.uses_own_ray():
        patches.start_ray(_with_prefix(options, "init-args-"), fork_request.__file__ if forks else None)
    elif not _cluster_has_gpus():
        options["client-resources-num-gpus"] = "0"
    patches.find("flwr.simulation.run_simulation:_run_simulation")(
        int(options["num-supernodes"]),
        EventType.FLWR_SIMULATION_RUN_LEAVE,
        client_app=client_app.app,
        server_app=server_app.app,
        backend_config={"client_resources": _with_prefix(options, "client-resources-")},
        server_app_context=Context(0, 0, {}, RecordDict(), request["settings"]),
    )


def _cluster_has_gpus() -> bool:
    """It leaves again, so that Flower joins the cluster in its own way."""
    import ray

    ray.init(logging_level=logging.WARNING)
    try:
        return any(node["Alive"] and {"CPU", "GPU"} <= node["Resources"].keys() for node in ray.nodes())
    finally:
        ray.shutdown()


def _with_prefix(options: dict[str, str], prefix: str) -> dict[str, Any]:
    """`init-args-num-cpus=2` as {"num_cpus": 2}."""
    chosen = {key.removeprefix(prefix): value for key, value in options.items() if key.startswith(prefix)}
    return {key.replace("-", "_"): json.loads(value) for key, value in chosen.items()}


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2:])
