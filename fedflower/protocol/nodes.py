"""The server's first question to a node, and its answer."""

from pydantic import BaseModel

from fedflower.config import Scalar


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


class NodeReport(BaseModel):
    """A node's answer. Of a device's own data it tells a hash and, unless the run is private, the class names and
    how it was read. It never names a file."""

    version: str
    partition_id: int | None = None
    name: str = ""
    problem: str = ""
    stays_warm: bool = False
    has_cuda: bool = False
    frozen_checksums: tuple[str, ...] = ()
    """Of the frozen weights that a device has kept from earlier runs."""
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
