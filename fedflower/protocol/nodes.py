"""The server's first question to a node, and its answer."""

from pydantic import BaseModel

from fedflower.config import Scalar


class NodeQuery(BaseModel):
    """The server's first question to a node."""

    settings: dict[str, Scalar]
    image_size: int
    server_has_test: bool
    shared_file: str


class NodeReport(BaseModel):
    """A node's answer. Of a device's own data it tells the class names, a hash and how it was read."""

    version: str
    partition_id: int | None = None
    name: str = ""
    problem: str = ""
    stays_warm: bool = False
    has_cuda: bool = False
    own_classes: tuple[str, ...] = ()
    own_fingerprint: str = ""
    own_notes: tuple[str, ...] = ()
    own_images: int = 0
    """Told only under `dp-level = image`, whose noise depends on it."""

    # Simulation only
    simulated_nodes: int = 0
    workers: int = 1
    shares_disk: bool = False
    gpu_ids: tuple[str, ...] = ()
    cluster_gpus: float = 0
