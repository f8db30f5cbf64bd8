"""Deals training rows to clients. Clients are served in order, so a smaller population is a prefix of a larger one."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from fedflower.base.errors import InputError
from fedflower.base.seeds import generator
from fedflower.base.text import counted
from fedflower.config import Config
from fedflower.data.dataset import Dataset
from fedflower.data.own_partition import own_partition

MAX_DEALT_ROWS = 100_000_000
_OR_COPIES = "or set dirichlet-disjoint = false to deal images more than once"


def split_clients(config: Config, dataset: Dataset) -> list[np.ndarray]:
    """Each client's rows of the training split."""
    if config.partition == "natural":
        return _natural(config.num_clients, dataset)
    if config.has_own_partition:
        return own_partition(config, dataset)
    sizes = _client_sizes(config, _client_size(config, len(dataset.train))).tolist()
    labels = dataset.train.labels
    pools = _Pools(np.zeros_like(labels) if config.partition == "iid" else labels, generator(config.seed, "pools"))
    if config.partition == "iid":
        return [pools.take(np.array([size])) for size in sizes]
    if config.partition == "labels":
        return _consecutive_labels(pools, config, sizes)
    rng = generator(config.seed, "dirichlet")
    return [
        pools.take(_dirichlet_counts(pools, size, config.dirichlet_alpha, config.dirichlet_disjoint, rng))
        for size in sizes
    ]


def label_counts(dataset: Dataset, rows: Sequence[np.ndarray]) -> np.ndarray:
    """Images per client (rows) and class (columns)."""
    counts = np.zeros((len(rows), len(dataset.classes)), dtype=np.int64)
    for client, held in enumerate(rows):
        counts[client] = np.bincount(dataset.train.labels[np.asarray(held, dtype=np.int64)], minlength=counts.shape[1])
    return counts


def describe_split(rows: Sequence[np.ndarray]) -> str:
    """A line such as `100 clients, 500 images each; 45,757 distinct images of 50,000 dealt; no client is empty`."""
    sizes = np.array([len(held) for held in rows])
    smallest, largest, empty = sizes.min(), sizes.max(), np.count_nonzero(sizes == 0)
    spread = counted(int(largest), "image") + " each"
    if smallest < largest:
        spread = f"{smallest:,} to {spread} (median {np.median(sizes):,.0f})"
    distinct = np.count_nonzero(np.bincount(np.concatenate(rows).astype(np.int64)))
    emptiness = "no client is" if not empty else "1 client is" if empty == 1 else f"{empty:,} clients are"
    return (
        f"{counted(len(rows), 'client')}, {spread}; "
        f"{counted(int(distinct), 'distinct image')} of {sizes.sum():,} dealt; {emptiness} empty"
    )


class _Pools:
    """A shuffled list of rows for each class that has any, with a cursor that restarts at the list's end."""

    def __init__(self, labels: np.ndarray, rng: np.random.Generator) -> None:
        shuffled = rng.permutation(len(labels))
        self._rows = shuffled[np.argsort(labels[shuffled], kind="stable")]
        self.sizes = np.unique(labels, return_counts=True)[1]
        self._starts = np.cumsum(self.sizes) - self.sizes
        self.taken = np.zeros_like(self.sizes)

    def take(self, counts: np.ndarray) -> np.ndarray:
        pool = np.repeat(np.arange(len(counts)), counts)
        place_in_request = np.arange(len(pool)) - (np.cumsum(counts) - counts)[pool]
        rows = self._rows[self._starts[pool] + (self.taken[pool] + place_in_request) % self.sizes[pool]]
        self.taken += counts
        return rows


def _client_size(config: Config, images: int) -> int:
    clients = config.num_clients
    size = config.samples_per_client or images // clients
    if size == 0:
        raise InputError(
            f"num-clients = {clients} exceeds the {images} training images. Lower it to {images} or less, "
            "or set samples-per-client and dirichlet-disjoint = false, which lets clients share images."
        )
    demand = f"num-clients = {clients} with samples-per-client = {size} needs {clients * size:,} images"
    if config.dirichlet_disjoint and clients * size > images:
        raise InputError(f"{demand}, and there are {images:,}. Lower either, {_OR_COPIES}.")
    if clients * size > MAX_DEALT_ROWS:
        raise InputError(f"{demand}, and the limit is {MAX_DEALT_ROWS:,}. Lower either.")
    return size


def _client_sizes(config: Config, mean: int) -> np.ndarray:
    """They follow the quantiles of a log-normal distribution, so every seed has the same sizes, in another order."""
    clients = config.num_clients
    if not config.size_skew:
        return np.full(clients, mean)
    quantiles = np.array([NormalDist().inv_cdf((place + 0.5) / clients) for place in range(clients)])
    sizes = _shared(clients * mean, np.exp(config.size_skew * quantiles))
    return generator(config.seed, "sizes").permutation(sizes)


def _shared(total: int, weights: np.ndarray) -> np.ndarray:
    """Whole parts of `total`. Each weight gets one, as far as there are enough, and its share of the rest."""
    first = np.arange(len(weights)) < total
    ends = np.rint(np.cumsum(weights) / weights.sum() * (total - first.sum())).astype(np.int64)
    return first + np.diff(ends, prepend=0)


def _dirichlet_counts(pools: _Pools, size: int, alpha: float, disjoint: bool, rng: np.random.Generator) -> np.ndarray:
    """Multinomial(size, q) with q ~ Dirichlet(alpha); if disjoint, q is renormalised over the classes with stock."""
    classes = len(pools.sizes)
    # Gamma(a) = Gamma(a + 1) * U^(1/a). In logarithms, a tiny alpha does not round the smaller shares to zero.
    log_shares = np.log(rng.standard_gamma(alpha + 1, classes)) - rng.standard_exponential(classes) / alpha
    stock = pools.sizes - pools.taken if disjoint else np.full(classes, size)
    counts = np.zeros(classes, dtype=np.int64)
    while missing := size - counts.sum():
        open_classes = np.flatnonzero(counts < stock)
        shares = np.exp(log_shares[open_classes] - log_shares[open_classes].max())
        counts[open_classes] += rng.multinomial(missing, shares / shares.sum())
        np.minimum(counts, stock, out=counts)
    return counts


def _consecutive_labels(pools: _Pools, config: Config, sizes: list[int]) -> list[np.ndarray]:
    """Client i holds labels i, i + 1, ... in equal parts, with the remainder on the first of them."""
    classes, clients, labels_per_client = len(pools.sizes), config.num_clients, config.labels_per_client
    if labels_per_client > classes:
        raise InputError(
            f"labels-per-client = {labels_per_client} exceeds the {classes} classes with training images. Lower it."
        )
    if config.dirichlet_disjoint and not config.samples_per_client:
        if config.size_skew:
            return _whole_classes_by_size(pools, np.array(sizes), labels_per_client)
        return _whole_classes(pools, clients, np.arange(classes) < labels_per_client)
    rows = []
    for client, size in enumerate(sizes):
        counts = np.zeros(classes, dtype=np.int64)
        counts[:labels_per_client] = size // labels_per_client
        counts[: size % labels_per_client] += 1
        rows.append(pools.take(np.roll(counts, client)))
    if config.dirichlet_disjoint and (short := pools.taken - pools.sizes).max() > 0:
        raise InputError(
            f"samples-per-client = {config.samples_per_client} needs {pools.taken[short.argmax()]:,} images of a class "
            f"that has {pools.sizes[short.argmax()]:,}. Lower it, leave it out, {_OR_COPIES}."
        )
    return rows


def _whole_classes(pools: _Pools, clients: int, first_holds: np.ndarray) -> list[np.ndarray]:
    """Each class is shared evenly among the clients that hold it, so unequal classes give unequal clients."""
    holders = sum((np.roll(first_holds, client) for client in range(clients)), np.zeros_like(pools.sizes))
    rows = []
    for client in range(clients):
        holds = np.roll(first_holds, client)
        rows.append(pools.take(holds * -((pools.taken - pools.sizes) // np.maximum(1, holders))))
        holders -= holds
    return rows


def _whole_classes_by_size(pools: _Pools, sizes: np.ndarray, labels_per_client: int) -> list[np.ndarray]:
    counts = np.zeros((len(sizes), len(pools.sizes)), dtype=np.int64)
    for label, images in enumerate(pools.sizes):
        if (holds := (label - np.arange(len(sizes))) % len(pools.sizes) < labels_per_client).any():
            counts[holds, label] = _shared(images, sizes[holds])
    return list(map(pools.take, counts))


def _natural(clients: int, dataset: Dataset) -> list[np.ndarray]:
    if dataset.owners is None:
        raise InputError("partition = natural needs a folder or a column per client. Choose another partition.")
    found = len(dataset.owner_names)
    if clients != found:
        raise InputError(f"The data set has {found} clients, but num-clients = {clients}. Set num-clients = {found}.")
    ends = np.cumsum(np.bincount(dataset.owners, minlength=found))
    return np.split(np.argsort(dataset.owners, kind="stable"), ends[:-1])
