"""Write the caller's partition to a file: lists of row numbers, or what a Flower Datasets partitioner deals."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import deepcopy
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from fedflower.api.own_data import is_table, length_of, splits_of, stored
from fedflower.base.errors import InputError
from fedflower.config import KEYS, Config
from fedflower.data.loading import plain_dataset
from fedflower.data.names import TRAIN, listed
from fedflower.data.own_partition import checked_rows, labels_hash
from fedflower.data.readers.arrow import quiet_datasets
from fedflower.data.source import MAX_IMAGES
from fedflower.experiment.choices import as_the_model_sees
from fedflower.runs.reader import TrainingRows

if TYPE_CHECKING:
    from datasets import Dataset as Table

_ROW = "fedflower_row"


def store_partition(partition: Any, dataset: Any, values: Mapping[str, Any], inputs: Path) -> Path:
    """`dataset` is the caller's object, or None where `values` name the data."""
    train = None if dataset is None else splits_of(dataset)[TRAIN]
    is_partitioner = hasattr(partition, "load_partition")
    content = _from_partitioner(partition, train, values) if is_partitioner else _from_lists(partition, train)
    name = type(partition).__name__.removesuffix("Partitioner").lower() if is_partitioner else "rows"
    return stored(inputs, name, ".json", lambda file: file.write_text(json.dumps(content)))


def _from_lists(given: Any, train: Any) -> object:
    if isinstance(given, list | tuple | Iterator):  # whose items may be the Subsets of torch's random_split
        given = [
            own.indices if hasattr(own, "indices") and getattr(own, "dataset", 0) is train else own for own in given
        ]
    rows = [own.tolist() for own in checked_rows(given, MAX_IMAGES if train is None else length_of(train), "partition")]
    is_a_runs = any(isinstance(own, TrainingRows) for own in (given.values() if isinstance(given, Mapping) else given))
    return {"clients": rows} if is_a_runs else rows


def _from_partitioner(partitioner: Any, train: Any, values: Mapping[str, Any]) -> object:
    from datasets import Dataset

    if partitioner.is_dataset_assigned():
        return _dealt_before(partitioner, train)
    if is_table(train):
        return _dealt(partitioner, train.with_format(None))
    reading = {key: value for key, value in values.items() if key in KEYS and KEYS[key].owner in ("data", "model")}
    loaded = plain_dataset(as_the_model_sees(Config.parse(reading)))
    table = Dataset.from_dict(dict.fromkeys(("label", "labels"), loaded.train.labels))
    return {"clients": _dealt(partitioner, table), "labels": labels_hash(loaded)}


def _dealt(partitioner: Any, table: "Table") -> list[list[int]]:
    """A partitioner takes one data set only, so a copy deals, and the caller's can be used again."""
    try:
        with quiet_datasets(progress=False):
            (copy := deepcopy(partitioner)).dataset = table.add_column(_ROW, np.arange(len(table)))
            parts = (copy.load_partition(client) for client in range(copy.num_partitions))
            return [part.select_columns(_ROW)[:][_ROW] for part in parts]
    except Exception as error:
        raise InputError(
            f"{type(partitioner).__name__} cannot deal a table with the columns {listed(table.column_names)}: "
            f"{error!r:.400}. It sees further columns only where dataset is a datasets.Dataset."
        ) from None


def _dealt_before(partitioner: Any, train: Any) -> list[list[int]]:
    """Its partitions carry no row numbers, so their rows are found by their content."""
    advice = "Pass that datasets.Dataset as dataset, or a new partitioner."
    if not is_table(train):
        raise InputError(f"The partitioner already has a data set. {advice}")
    rows = defaultdict(list)
    for row, content in enumerate(_contents(train)):
        rows[content].append(row)
    equal_rows = {content: cycle(each) for content, each in rows.items()}
    parts = [list(_contents(partitioner.load_partition(client))) for client in range(partitioner.num_partitions)]
    if any(content not in rows for part in parts for content in part):
        raise InputError(f"The partitioner has another data set than this run. {advice}")
    return [[next(equal_rows[content]) for content in part] for part in parts]


def _contents(table: "Table") -> Iterator[int]:
    for batch in table.with_format("arrow").iter(128):
        yield from (xxhash.xxh3_128_intdigest(repr(row).encode()) for row in batch.to_pylist())
