"""What travels in a message.

A message serves one client or several, each in a slot. Slot 0 uses Flower's stock record keys ("arrays",
"metrics", "config"), so a stock ClientApp understands a FedAvg message for one client as it is.

    config       the train config, "server-round" and "clients"
    arrays       the model to start from; arrays.N where slot N has one of its own
    mixture.N    instead: which models slot N mixes, and their weights
    model.J      client J's model, by value; or
    store        the file that holds all models, for a node that shares the server's disk
"""

import math
import uuid
from pathlib import Path
from typing import cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from .arrays import Layout, Model, from_record, to_record
from .mixing import mix
from .store import ModelFile

Mixture = tuple[np.ndarray, np.ndarray]


def slot_key(name: str, slot: int) -> str:
    return f"{name}.{slot}" if slot else name


def clients_of(content: RecordDict) -> list[int]:
    """The client in each slot."""
    return cast(list[int], content.config_records["config"]["clients"])


def pack_mixtures(mixtures: list[Mixture], models: ModelFile, by_reference: bool) -> RecordDict:
    content = RecordDict()
    for slot, (sources, weights) in enumerate(mixtures):
        content[slot_key("mixture", slot)] = ConfigRecord(
            {
                "generation": models.path.name,
                "sources": sources.astype("<i4").tobytes(),
                "weights": weights.astype("<f8").tobytes(),
            }
        )
    if by_reference:
        content["store"] = ConfigRecord({"path": str(models.path), "layout": models.layout.to_json()})
    else:
        for source in np.unique(np.concatenate([sources for sources, _ in mixtures])):
            content[f"model.{source}"] = to_record(models.read(int(source)))
    return content


def starting_model(content: RecordDict, slot: int = 0) -> Model:
    """The model that a client trains from: the global one, or the mix of its neighbours' under gossip."""
    mixture = content.config_records.get(slot_key("mixture", slot))
    if mixture is None:
        own = slot_key("arrays", slot)
        return from_record(content.array_records[own if own in content else "arrays"])
    sources = np.frombuffer(cast(bytes, mixture["sources"]), "<i4")
    weights = np.frombuffer(cast(bytes, mixture["weights"]), "<f8")
    if store := _store_of(content):
        with store.block_reader() as read:
            return mix(sources, weights, store.layout, read, str(mixture["generation"]))

    def read_record(source: int, name: str, start: int, block: np.ndarray) -> None:
        # The elements end an Array's bytes. Decoding it would copy every neighbour's whole model.
        array = content.array_records[f"model.{source}"][name]
        offset = len(array.data) - (math.prod(array.shape) - start) * block.itemsize
        block[:] = np.frombuffer(array.data, block.dtype, len(block), offset)

    first = content.array_records[f"model.{sources[0]}"]
    layout = Layout(tuple((name, array.dtype, tuple(array.shape)) for name, array in first.items()))
    return mix(sources, weights, layout, read_record, str(mixture["generation"]))


class ReplyWriter:
    """Builds a reply slot by slot. Models go back the way they came: by value, or through the shared disk."""

    def __init__(self, request: RecordDict) -> None:
        self.content = RecordDict()
        store = _store_of(request)
        self._file = store and ModelFile(store.path.with_name(f"reply-{uuid.uuid4().hex}.bin"), store.layout)

    def add(self, slot: int, metrics: MetricRecord, model: Model | None = None) -> None:
        if model is not None and self._file and Layout.of(model) == self._file.layout:
            self._file.write(slot, model)
            self.content["reply-file"] = ConfigRecord({"name": self._file.path.name})
        elif model is not None:
            self.content[slot_key("arrays", slot)] = to_record(model)
        self.content[slot_key("metrics", slot)] = metrics

    def fail(self, slot: int, reason: str) -> None:
        self.content[slot_key("failure", slot)] = ConfigRecord({"reason": reason})


def reply_file(content: RecordDict, folder: Path, layout: Layout) -> ModelFile | None:
    record = content.config_records.get("reply-file")
    name = Path(str(record["name"])).name if record else ""
    return ModelFile(folder / name, layout) if name.startswith("reply-") else None


def array_bytes(content: RecordDict) -> int:
    records = (record for record in content.values() if isinstance(record, ArrayRecord))
    return sum(len(array.data) for record in records for array in record.values())


def _store_of(content: RecordDict) -> ModelFile | None:
    record = content.config_records.get("store")
    return None if record is None else ModelFile(Path(str(record["path"])), Layout.from_json(str(record["layout"])))
