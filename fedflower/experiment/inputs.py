"""The data, the split and the graph of a config. They need no torch, so their errors come at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedflower.base.errors import InputError
from fedflower.base.plugins import load_object
from fedflower.base.seeds import generator
from fedflower.blind.methods import check_blind
from fedflower.clock.links import Links, LinkTable
from fedflower.config import DEVICE_DATA, Config
from fedflower.data import Dataset, load_dataset, normalization, split_clients, with_stored_range
from fedflower.data.dataset import Channels
from fedflower.data.holding_out import hold_out
from fedflower.experiment.choices import as_the_model_sees, settle
from fedflower.experiment.graphs import match_graph_to_names, topology_of, with_embedded_topology
from fedflower.experiment.warm_start import check_test_images
from fedflower.models.normalization import normalization_notes, published_normalization
from fedflower.privacy.refusals import check_scaling
from fedflower.strategies import Parts
from fedflower.topologies import Topology

DEVICE_IMAGE_SIZE = 32
POOLING_NEEDS_ALL_IMAGES = "Pooled training needs all images in one place, and the devices keep theirs. Simulate it."
_ONE_GROUP_EACH = "A class needs two groups to be on both sides. Set group-column to another column, or to none."


@dataclass(frozen=True)
class Inputs:
    config: Config
    dataset: Dataset | None  # None when only the devices have data
    rows: list[np.ndarray]
    topology: Topology | None
    stored_info: Mapping[str, Any] | None = None
    validation: Sequence[np.ndarray] = ()
    """Each client's rows that `validation-share` holds out of `rows`."""

    @classmethod
    def load(
        cls,
        config: Config,
        rows: list[np.ndarray] | None = None,
        stored_info: Mapping[str, Any] | None = None,
        validation: Sequence[np.ndarray] = (),
    ) -> "Inputs":
        """The further arguments are a resumed run's split and run.json. Such a run keeps its graph's order too."""
        if stored_info is None:
            if config.normalization == "model":
                published_normalization(config)  # a model that has none is refused before any image is read
            if config.links:
                LinkTable.read(config.links)
            check_blind(config := settle(config))
        if config.extra_metrics:
            load_object(config.extra_metrics, "extra-metrics")
        config = with_embedded_topology(config)
        topology = topology_of(config) if config.traits.uses_graph else None
        if config.dataset == DEVICE_DATA:
            if config.traits.pools_data:
                raise InputError(POOLING_NEEDS_ALL_IMAGES)
            if stored_info is None:
                _check_aggregator(config, topology, config.num_clients)
            return cls(config, None, [], topology, stored_info)
        dataset = load_dataset(
            as_the_model_sees(config) if stored_info is None else with_stored_range(config, stored_info)
        )
        if not dataset.test:
            raise InputError(
                f"{config.dataset} has no test images, and test-share = {config.test_share:g} holds none out. "
                + (
                    _ONE_GROUP_EACH
                    if config.test_share and "groups" in dataset.reading.taken
                    else "Raise it, or add images."
                )
            )
        if rows is None:
            check_scaling(config, dataset)
            check_test_images(config, dataset)
            rows, validation = hold_out(config, dataset.train, split_clients(config, dataset))
            for client in config.left_out:
                rows[client] = rows[client][:0]
                validation[client : client + 1] = [own[:0] for own in validation[client : client + 1]]
            if not any(map(len, rows)):
                raise InputError("left-out-clients names every client that has images, so none would train.")
            if config.validation_share and not any(map(len, validation)):
                raise InputError(
                    "validation-share holds out nothing, since no class has two training images or groups."
                )
            if topology and config.partition == "natural":
                config = match_graph_to_names(config, dataset.owner_names)
                topology = topology_of(config)
            _check_aggregator(config, topology, sum(len(own) > 0 for own in rows))
            if config.substitution:
                _substitute_one_image(config, dataset, rows, validation)
        return cls(config, dataset, rows, topology, stored_info, validation)

    @cached_property
    def training_rows(self) -> list[np.ndarray]:
        """What each client trains on. Where the images are pooled, client 0 has them all."""
        if not self.config.traits.pools_data:
            return self.rows
        return [np.unique(np.concatenate(self.rows)), *(rows[:0] for rows in self.rows[1:])]

    @property
    def site_names(self) -> list[str]:
        """Each client's name, as far as the config and the data tell. A client without one gets an empty name."""
        names = self.config.device_names or (self.dataset.owner_names if self.dataset else ())
        return list(names) or [""] * self.config.num_clients

    def links(self, names: Sequence[str] | None = None) -> Links | None:
        """A resumed run keeps the speeds with which it began."""
        if not self.config.links:
            return None
        if self.stored_info is not None:
            return Links.from_json(self.stored_info["links"])
        return LinkTable.read(self.config.links).resolve(names or self.site_names)

    @cached_property
    def data_config(self) -> Config:
        """The config with which others read images as this run does. `config` stays as the user gave it."""
        if self.stored_info is not None:
            return with_stored_range(self.config, self.stored_info)
        config = as_the_model_sees(self.config)
        return config.replace(pixel_range=self.dataset.pixel_range) if self.dataset else config

    @property
    def image_size(self) -> int:
        if self.dataset:
            return self.dataset.image_size
        return self.data_config.image_size or self.data_config.input_size or DEVICE_IMAGE_SIZE

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes are empty where the devices have yet to tell theirs."""
        if self.dataset:
            return self.dataset.classes
        return tuple(dict.fromkeys(filter(None, map(str.strip, self.config.classes.split(",")))))

    @cached_property
    def normalization(self) -> tuple[Channels, Channels]:
        """The mean and standard deviation per channel, for pixels in 0..1."""
        if self.stored_info is not None:
            stored = self.stored_info["normalization"]
            return tuple(stored["mean"]), tuple(stored["std"])
        if self.config.normalization == "model":
            return published_normalization(self.config)
        return normalization(self.config, self.dataset if self.config.dp_level == "none" else None)

    @property
    def notes(self) -> list[str]:
        """What the user should hear before a new run: how the graph was read, and what the model expects."""
        graph_notes = [f"Graph {self.topology.name}: {note}" for note in self.topology.notes] if self.topology else []
        if self.stored_info is not None:
            return graph_notes
        return [*graph_notes, *normalization_notes(self.config, *self.normalization)]


def _check_aggregator(config: Config, topology: Topology | None, clients_with_images: int) -> None:
    if topology and config.gossip_steps == 1:
        fewest = min(int(np.diff(topology.matrix(number + 1).indptr).min()) for number in range(topology.period))
        cause = f"on {topology.name}, a client has only {fewest} with its own. Choose a denser graph"
    elif config.traits.is_centralized:
        fewest = min(clients_with_images, int(config.deciding_settings()["clients-per-round"]))
        cause = f"a round brings only {fewest}. Let more clients take part"
    else:
        return
    Parts(config).aggregator.check_count(config, fewest, cause)


def _substitute_one_image(config: Config, dataset: Dataset, rows: list[np.ndarray], held: Sequence[np.ndarray]) -> None:
    """In one slot of one client, put an unused image drawn from that client's label distribution."""
    rng, labels = generator(config.seed, "substitution", config.substitution), dataset.train.labels
    unused = np.setdiff1d(np.arange(len(labels)), np.concatenate([*rows, *held]))
    for client in rng.permutation(len(rows)):
        own = labels[rows[client]]
        if len(own := own[np.isin(own, labels[unused])]):
            rows[client] = rows[client].copy()
            rows[client][rng.integers(len(rows[client]))] = rng.choice(unused[labels[unused] == rng.choice(own)])
            return
    raise InputError("A twin run needs an image that no client holds, and none is left. Lower samples-per-client.")
