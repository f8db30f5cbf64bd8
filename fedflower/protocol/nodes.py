"""The server's first question to a node, and its answer."""

from pydantic import BaseModel

from fedflower.blind.identity import Card
from fedflower.config import KEYS, Config, Scalar
from fedflower.runs.plugin_hashes import plugin_specs
from fedflower.strategies import Parts, Turn

MAY_STAY_ON_THE_SERVER = ("strategy", "aggregator", "server-optimizer", "partition")
"""The keys whose plug-ins a node needs in some runs only."""


class NodeQuery(BaseModel):
    """The server's first question to a node."""

    settings: dict[str, Scalar]
    image_size: int
    server_has_test: bool
    shared_file: str
    run_id: str
    fingerprints: tuple[str, ...] = ()
    """Of the devices' data that the run has admitted."""
    classes: tuple[str, ...] = ()
    count_epsilon: float = 0.0
    """Above 0 where the run hides how many images a client has."""
    count_for: int | None = None
    """The client whose count the server now asks for."""
    plugins: tuple[str, ...] = ()
    """Those that the node will need, so that a site can refuse them before the first round."""


class NodeReport(BaseModel):
    """A node's answer. Of a device's own data it tells a hash and, unless the run is private, the class names and
    how it was read. It never names a file."""

    version: str
    partition_id: int | None = None
    name: str = ""
    problem: str = ""
    stays_warm: bool = False
    has_cuda: bool = False
    gpu_problem: str = ""
    """Why it cannot use a GPU that it has."""
    frozen_checksums: tuple[str, ...] = ()
    """Of the frozen weights that a device has kept from earlier runs."""
    card: Card | None = None
    """The public keys with which a device hides its update."""
    own_classes: tuple[str, ...] = ()
    own_fingerprint: str = ""
    own_notes: tuple[str, ...] = ()
    own_count: int | None = None
    """Only when asked for, and with the run's noise. 0 where the device's own budget does not allow it."""

    # Simulation only
    simulated_nodes: int = 0
    workers: int = 1
    shares_disk: bool = False
    gpu_ids: tuple[str, ...] = ()
    cluster_gpus: float = 0


def plugins_on_nodes(config: Config) -> tuple[str, ...]:
    specs = {key: spec for key, spec in plugin_specs(config).items() if not KEYS[key].stays_on_server}
    strategy = Parts(config).strategy
    has_client_side = strategy.client_turn is not Turn or strategy.local_rule is not None
    shares_options = has_client_side and hasattr(strategy, "Options")
    needs = has_client_side, strategy.uses_graph, shares_options, config.feature_skew > 0
    is_needed = dict(zip(MAY_STAY_ON_THE_SERVER, needs, strict=True))
    return tuple(spec for key, spec in specs.items() if is_needed.get(key, True))
