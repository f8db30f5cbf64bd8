"""The data, the split and the graph of a config. They need no torch, so their errors come at once."""

from dataclasses import dataclass

import numpy as np

from fedflower.base.errors import InputError
from fedflower.base.seeds import generator
from fedflower.config import DEVICE_DATA, Config
from fedflower.data import Dataset, load_dataset, split_clients
from fedflower.experiment.graphs import topology_of, with_embedded_topology
from fedflower.topologies import Topology

DEVICE_IMAGE_SIZE = 32


@dataclass(frozen=True)
class Inputs:
    config: Config
    dataset: Dataset | None  # None when only the devices have data
    rows: list[np.ndarray]
    topology: Topology | None

    @classmethod
    def load(cls, config: Config, rows: list[np.ndarray] | None = None) -> "Inputs":
        """`rows` is a resumed run's split."""
        config = with_embedded_topology(config)
        topology = topology_of(config) if config.traits.uses_graph else None
        if config.dataset == DEVICE_DATA:
            return cls(config, None, [], topology)
        dataset = load_dataset(config)
        if not dataset.test:
            raise InputError(
                f"{config.dataset} has no test images, and test-share = {config.test_share:g} holds none out. "
                "Raise it, or add images."
            )
        if rows is None:
            rows = split_clients(config, dataset)
            if config.substitution:
                _substitute_one_image(config, dataset, rows)
        return cls(config, dataset, rows, topology)

    @property
    def image_size(self) -> int:
        return self.dataset.image_size if self.dataset else self.config.image_size or DEVICE_IMAGE_SIZE

    @property
    def classes(self) -> tuple[str, ...]:
        """Empty where the devices have yet to tell theirs."""
        if self.dataset:
            return self.dataset.classes
        return tuple(dict.fromkeys(filter(None, map(str.strip, self.config.classes.split(",")))))


def _substitute_one_image(config: Config, dataset: Dataset, rows: list[np.ndarray]) -> None:
    """In one slot of one client, put an unused image drawn from that client's label distribution."""
    rng, labels = generator(config.seed, "substitution", config.substitution), dataset.train.labels
    unused = np.setdiff1d(np.arange(len(labels)), np.concatenate(rows))
    for client in rng.permutation(len(rows)):
        own = labels[rows[client]]
        if len(own := own[np.isin(own, labels[unused])]):
            rows[client] = rows[client].copy()
            rows[client][rng.integers(len(rows[client]))] = rng.choice(unused[labels[unused] == rng.choice(own)])
            return
    raise InputError("A twin run needs an image that no client holds, and none is left. Lower samples-per-client.")
