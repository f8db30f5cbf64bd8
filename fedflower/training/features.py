"""The features of images under a frozen backbone. Each is computed once, and kept in the cache for all runs."""

import sqlite3
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from fedflower.base.plugins import is_plugin, loaded_hash
from fedflower.data import Split
from fedflower.data.batches import Preprocessor, to_tensor
from fedflower.data.cache import cache_folder
from fedflower.models.backbone import Backbone
from fedflower.models.network import Network
from fedflower.training.client_data import Batch, ClientData

_PIXELS_AT_ONCE = {"cpu": 4 * 224**2, "cuda": 64 * 224**2}
_LARGEST_BATCH = {"cpu": 16, "cuda": 256}
_IMAGES_PER_COMMIT = 512
_LOCK_SECONDS = 60


class Features:
    """It serves the backbone that the network holds when it is first used."""

    def __init__(self, network: Network, preprocess: Preprocessor, settings: object) -> None:
        """`settings` are all else that the features depend on."""
        assert network.linear_head is not None
        self._network, self._head, self._preprocess, self._settings = network, network.linear_head, preprocess, settings
        self._dtype, kind = network.flat[:0].cpu().numpy().dtype, "cpu" if network.device.type == "cpu" else "cuda"
        self._batch = max(1, min(_LARGEST_BATCH[kind], _PIXELS_AT_ONCE[kind] // network.architecture.input_size**2))
        self._backbone: Backbone | None = None

    def of(self, split: Split, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        pictures, first, place = np.unique(
            split.appearances[rows].view(np.int64), return_index=True, return_inverse=True
        )
        features, missing = np.empty((len(pictures), self._head.width), self._dtype), np.ones(len(pictures), dtype=bool)
        with suppress(sqlite3.Error, OSError), self._table() as table:
            for at, picture in enumerate(pictures.tolist()):
                for (stored,) in table.execute("SELECT value FROM features WHERE picture = ?", (picture,)):
                    features[at], missing[at] = np.frombuffer(stored, self._dtype), False
        wanted = np.flatnonzero(missing)
        for start in range(0, len(wanted), _IMAGES_PER_COMMIT):
            part = wanted[start : start + _IMAGES_PER_COMMIT]
            features[part] = self.computed(split, rows[first[part]], threads)
            with suppress(sqlite3.Error, OSError), self._table() as table:  # a full disk costs only time
                pairs = ((int(pictures[at]), features[at].tobytes()) for at in part)
                table.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", pairs)
        return features[place]

    def computed(self, split: Split, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """Batches are filled up to one size, since a kernel's rounding can depend on that."""
        network = self._network
        backbone = self._backbone = self._backbone or Backbone(
            network.module, self._head, network.architecture.input_size
        )

        def compute(start: int) -> Tensor:
            own = rows[start : start + self._batch]
            images = self._preprocess.test(to_tensor(split.images[np.resize(own, self._batch)], network.device))
            with network.autocast():
                return backbone(images)[: len(own)].to(network.dtype)

        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            batches = list((pool.map if threads > 1 else map)(compute, range(0, len(rows), self._batch)))
        return torch.cat([network.flat.new_zeros(0, self._head.width), *batches]).cpu().numpy()

    def seconds_per_image(self, split: Split) -> float:
        self.computed(split, rows := np.arange(self._batch) % len(split))
        began = time.perf_counter()
        self.computed(split, rows)
        return (time.perf_counter() - began) / len(rows)

    @cached_property
    def _file(self) -> Path:
        network, name = self._network, self._network.architecture.name
        versions = [metadata.version(library) for library in ("torch", "torchvision", "timm")]
        code = loaded_hash(name) if is_plugin(name) else ""
        facts = name, code, network.architecture.input_size, network.device.type, versions, self._settings
        digest = xxhash.xxh3_128(repr(facts).encode())
        for segment in network.parameters + network.statistics:
            if not network.in_a_head(segment):
                digest.update(segment.shaped(network.flat).cpu().numpy().tobytes())
        return cache_folder() / "features" / f"{digest.hexdigest()}.sqlite"

    @contextmanager
    def _table(self) -> Iterator[sqlite3.Connection]:
        self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file.touch(mode=0o600)
        try:
            with closing(sqlite3.connect(self._file, timeout=_LOCK_SECONDS)) as connection, connection:
                connection.execute("CREATE TABLE IF NOT EXISTS features (picture INTEGER PRIMARY KEY, value BLOB)")
                yield connection
        except sqlite3.DatabaseError as error:
            if not isinstance(error, sqlite3.OperationalError):  # it is damaged, and not only busy
                self._file.unlink(missing_ok=True)
            raise


class FeatureData(ClientData):
    """Its batches hold features in place of images. The network takes either."""

    def __init__(self, split: Split, rows: np.ndarray, features: Features, device: torch.device) -> None:
        self.split, self.rows, self.device, self._features = split, rows, device, features
        self.labels = torch.from_numpy(np.array(split.labels[rows])).to(device, non_blocking=True)
        self._values: Tensor | None = None

    def load(self, threads: int = 1) -> Tensor:
        if self._values is None:
            self._values = torch.from_numpy(self._features.of(self.split, self.rows, threads)).to(self.device)
        return self._values

    def epoch(self, batch_size: int, rng: np.random.Generator, among: np.ndarray | None = None) -> Iterator[Batch]:
        order = torch.from_numpy(rng.permutation(len(self) if among is None else among))
        order = order.to(self.device, non_blocking=True)
        for start in range(0, len(order), batch_size):
            yield self.load()[order[start : start + batch_size]], self.labels[order[start : start + batch_size]]

    def in_order(self, batch_size: int = 0, part: int = 0, parts: int = 1) -> Iterator[Batch]:
        batch_size = batch_size or _IMAGES_PER_COMMIT
        for start in range(part * batch_size, len(self), parts * batch_size):
            yield self.load()[start : start + batch_size], self.labels[start : start + batch_size]
