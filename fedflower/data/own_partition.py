"""A split that the user gives: a partition.json, or a function."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedflower.base.errors import InputError
from fedflower.base.plugins import is_plugin, load_object
from fedflower.base.seeds import generator
from fedflower.base.text import counted, decode_text
from fedflower.config import MAX_CLIENTS, Config
from fedflower.data.dataset import Dataset, fingerprint_of

_SHAPE = "a list of row numbers for each client, such as [[0, 1, 2], [3, 4]]"


def own_partition(config: Config, dataset: Dataset) -> list[np.ndarray]:
    rows = (_from_function if is_plugin(config.partition) else _from_file)(config, dataset)
    if not any(map(len, rows)):
        raise InputError(f"partition = {config.partition!r} gives no client a training image.")
    if not config.is_auto("num-clients") and len(rows) != config.num_clients:
        raise InputError(
            f"partition = {config.partition!r} has {counted(len(rows), 'client')}, but num-clients = "
            f"{config.num_clients}. Set num-clients = {len(rows)}."
        )
    return rows


def labels_hash(dataset: Dataset) -> str:
    """It tells whether row numbers mean the same images, at whatever size those are cached."""
    return fingerprint_of(dataset.train.labels.tolist())


def checked_rows(given: Any, images: int, origin: str) -> list[np.ndarray]:
    """`given` has each client's rows, in a list or by the clients' numbers."""
    if isinstance(given, Mapping):
        by_number = {str(client): rows for client, rows in given.items()}
        if by_number.keys() != set(map(str, range(len(given)))):
            raise InputError(f"{origin} must number its clients from 0 to {len(given) - 1}, or be {_SHAPE}.")
        given = [by_number[str(client)] for client in range(len(given))]
    try:
        rows = [np.asarray(sorted(own) if isinstance(own, set) else own) for own in given]
    except (TypeError, ValueError):
        raise InputError(f"{origin} must be {_SHAPE}.") from None
    if not 0 < len(rows) <= MAX_CLIENTS:
        raise InputError(f"{origin} has {len(rows):,} clients. Give from 1 to {MAX_CLIENTS:,}.")
    for client, own in enumerate(rows):
        if own.ndim != 1 or (own.size and own.dtype.kind not in "iu"):
            raise InputError(f"{origin} must be {_SHAPE}. Client {client} has {own.tolist()!r:.60}.")
        if (outside := own[(own < 0) | (own >= images)]).size:
            raise InputError(
                f"{origin} gives client {client} the row {outside[0]}, and the rows run from 0 to {images - 1}."
            )
    return [own.astype(np.int64) for own in rows]


def _from_function(config: Config, dataset: Dataset) -> list[np.ndarray]:
    deal, labels = load_object(config.partition, "partition"), dataset.train.labels

    def dealt() -> list[np.ndarray]:
        try:
            rows = deal(labels.copy(), config.num_clients, generator(config.seed, "partition"))
        except Exception as error:
            raise InputError(
                f"partition = {config.partition!r} raised {error!r}. It is called with (labels, num_clients, rng)."
            ) from None
        return checked_rows(rows, len(labels), f"The result of partition = {config.partition!r}")

    rows, again = dealt(), dealt()
    if len(rows) != len(again) or not all(map(np.array_equal, rows, again)):
        raise InputError(
            f"partition = {config.partition!r} deals in another way each time, so runs with one seed could not be "
            "compared. Draw all randomness from its third argument, `rng`."
        )
    return rows


def _from_file(config: Config, dataset: Dataset) -> list[np.ndarray]:
    file = Path(config.partition).expanduser()
    content = _read_json(file)
    if not (isinstance(content, dict) and "clients" in content):
        return _from_source_rows(content, dataset, str(file))
    if content.get("labels") not in (None, labels_hash(dataset)):
        raise _for_other_images(file, config)
    rows = checked_rows(content["clients"], len(dataset.train), str(file))
    # The run folders of earlier releases have no hash, but they do have each client's classes.
    if "labels" not in content and file.name == "partition.json" and (beside := file.with_name("labels.json")).exists():
        counts = [np.bincount(dataset.train.labels[own], minlength=len(dataset.classes)).tolist() for own in rows]
        if file.with_name("run.json").exists() and _read_json(beside) != {"counts": counts}:
            raise _for_other_images(file, config)
    # The new run holds out its own validation images.
    held = checked_rows(content.get("validation") or [[]] * len(rows), len(dataset.train), str(file))
    if len(held) != len(rows):
        raise InputError(f"{file} has {len(rows):,} clients, but validation rows for {len(held):,}.")
    return [np.concatenate(both) for both in zip(rows, held, strict=True)]


def _from_source_rows(given: Any, dataset: Dataset, origin: str) -> list[np.ndarray]:
    """Plain lists count the rows as the user has them, before any is held out or left out."""
    if dataset.train.source_rows is None:
        raise InputError(
            "partition has row numbers, but the images of folders and label tables are read in no order of yours. "
            "Name each image's client in a column or a folder, or give a function that deals by label."
        )
    position = np.full(dataset.reading.rows, -1)
    position[dataset.train.source_rows] = np.arange(len(dataset.train))
    places = (position[own] for own in checked_rows(given, len(position), origin))
    return [own[own >= 0] for own in places]


def _read_json(file: Path) -> Any:
    try:
        return json.loads(decode_text(file.read_bytes()))
    except (OSError, ValueError) as error:
        raise InputError(f"partition: cannot read {file} as JSON: {error}") from None


def _for_other_images(file: Path, config: Config) -> InputError:
    return InputError(
        f"{file} deals other training images than dataset = {config.dataset!r} has here. Use that run's dataset, "
        "test-share and columns. If its partition was natural, set partition = natural."
    )
