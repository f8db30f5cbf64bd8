"""Mend the faults of Flower's pool of Ray workers, for which it has no settings."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

_MOST_WORKERS = 4096
_FLOAT32_ERROR = 1e-6


def mend_flowers_pool() -> None:
    """Flower imports the ClientApp before it starts a worker. Outside a simulation, this does nothing."""
    if "flwr.simulation.app" not in sys.modules:
        return
    from flwr.server.superlink.fleet.vce import vce_api
    from flwr.simulation.ray_transport import ray_actor

    # Flower keeps handing messages to a dead worker.
    actor: Any = ray_actor.ClientAppActor
    actor._default_options.update(max_restarts=-1, max_task_retries=1)
    actor.__ray_metadata__.method_meta.max_task_retries["terminate"] = 0  # or Ray warns at every shutdown

    # It drives each worker from a thread, and Python's default pool has at most min(32, cores + 4) of them.
    vars(vce_api)["ThreadPoolExecutor"] = partial(ThreadPoolExecutor, _MOST_WORKERS)

    # A GPU share of 0.2 reaches it as 0.200000003, of which only four fit in a GPU.
    flowers_pool_size = ray_actor.pool_size_from_resources

    def pool_size(client_resources: dict[str, int | float]) -> int:
        share = client_resources.get("num_gpus", 0) * (1 - _FLOAT32_ERROR)
        return flowers_pool_size({**client_resources, "num_gpus": share})

    ray_actor.pool_size_from_resources = pool_size
