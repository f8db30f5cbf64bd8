"""Data sets and their split among clients. Importing this, and opening a warm cache, needs only numpy."""

from fedflower.data.dataset import Dataset, Split, normalization, relabel
from fedflower.data.loading import load_dataset, with_stored_range
from fedflower.data.splits import describe_split, label_counts, split_clients

__all__ = [
    "Dataset",
    "Split",
    "describe_split",
    "label_counts",
    "load_dataset",
    "normalization",
    "relabel",
    "split_clients",
    "with_stored_range",
]
