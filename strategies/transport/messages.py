"""What travels in a message.

A message serves one client or several, each in a slot. Slot 0 uses Flower's stock record keys ("arrays",
"metrics", "config"), so a stock ClientApp understands a FedAvg message for one client as it is.

    config       the train config, "server-round" and "clients"
    arrays       the model to start from; arrays.N where slot N has one of its own
    mixture.N    instead: which models slot N mixes, and their weights
    model.J      client J's model, by value; or
    store        the file that holds all models, for a node that shares the server's disk

A reply has "metrics.N" for each slot, and its model as "arrays.N", in a file on the shared disk, or through a codec as
"encoded.N". A client that failed has "failure.N" instead.

A question is an evaluate message whose config has "question". Its answer is numbers in "metrics.N", and any arrays in
"answer.N".
"""

import math
import uuid
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from ..arrays import Layout, Model, from_record, to_record
from ..mixing import SumCache
from ..model_stack import Models
from ..result import EXAMPLES
from ..store import Store
from ..store.model_file import LinkedModelFile, ModelFile
from .records import arrays_in, configs_in, metrics_in

Mixture = tuple[np.ndarray, np.ndarray]


class Encoded(NamedTuple):
    """A model's change from a reference, as a codec wrote it."""

    payload: Model
    reference_checksum: str


def slot_key(name: str, slot: int) -> str:
    return f"{name}.{slot}" if slot else name


def clients_of(content: RecordDict) -> list[int]:
    """The client in each slot."""
    return cast(list[int], configs_in(content)["config"]["clients"])


def pack_rows(
    mixtures: Sequence[Mixture] | Mapping[int, Mixture], generation: str = "", shared: bool = False
) -> RecordDict:
    """`mixtures` go by slot. With `shared`, a slot gets one model to start from, which is no neighbour's."""
    content = RecordDict()
    for slot, (sources, weights) in mixtures.items() if isinstance(mixtures, Mapping) else enumerate(mixtures):
        row = {"sources": sources.astype("<i4").tobytes(), "weights": weights.astype("<f8").tobytes()}
        content[slot_key("mixture", slot)] = ConfigRecord({"generation": generation, **row, "shared": shared})
    return content


def pack_mixtures(
    mixtures: Sequence[Mixture] | Mapping[int, Mixture], store: Store, by_reference: bool, shared: bool = False
) -> RecordDict:
    """The rows, with the models that they name."""
    content = pack_rows(mixtures, store.generation, shared)
    rows = mixtures.values() if isinstance(mixtures, Mapping) else mixtures
    if by_reference:
        content["store"] = store.reference()
    else:
        for source in np.unique(np.concatenate([sources for sources, _ in rows])):
            content[f"model.{source}"] = to_record(store.read(int(source)))
    return content


def pack_own_models(clients: Sequence[int], store: Store, by_reference: bool) -> RecordDict:
    """Each client gets the model that the store has for it."""
    rows = [(np.array([0 if store.is_shared else client]), np.ones(1)) for client in clients]
    return pack_mixtures(rows, store, by_reference, shared=True)


def mixture_of(content: RecordDict, slot: int) -> Mixture | None:
    record = configs_in(content).get(slot_key("mixture", slot))
    if record is None:
        return None
    return np.frombuffer(cast(bytes, record["sources"]), "<i4"), np.frombuffer(cast(bytes, record["weights"]), "<f8")


def has_neighbours(content: RecordDict, slot: int) -> bool:
    record = configs_in(content).get(slot_key("mixture", slot))
    return record is not None and not record.get("shared")


def starting_model(content: RecordDict, slot: int = 0) -> Model:
    """The model that a client trains from: the global one, or the mix of its neighbours' under gossip."""
    if slot_key("mixture", slot) not in content:
        return from_record(_own_record(content, slot))
    return _mixed_models(content, slot, None).weighted_sum()


def received_models(content: RecordDict, slot: int = 0, cache: SumCache | None = None) -> Models:
    """The models in a slot's mixture. A model that all clients share counts as the client's own."""
    if has_neighbours(content, slot):
        return _mixed_models(content, slot, cache)
    model = starting_model(content, slot)

    def read(source: int, name: str, start: int, block: np.ndarray) -> None:
        block[:] = model[name].reshape(-1)[start : start + len(block)]

    own = np.array([clients_of(content)[slot]])
    return Models(own, np.ones(1), Layout.of(model), lambda: nullcontext(read), lambda: model)


def _own_record(content: RecordDict, slot: int) -> ArrayRecord:
    own = slot_key("arrays", slot)
    return arrays_in(content)[own if own in content else "arrays"]


def _mixed_models(content: RecordDict, slot: int, cache: SumCache | None) -> Models:
    sources, weights = cast(Mixture, mixture_of(content, slot))
    generation = str(configs_in(content)[slot_key("mixture", slot)]["generation"])

    def read_record(source: int, name: str, start: int, block: np.ndarray) -> None:
        # The elements end an Array's bytes. Decoding it would copy every neighbour's whole model.
        array = arrays_in(content)[f"model.{source}"][name]
        offset = len(array.data) - (math.prod(array.shape) - start) * block.itemsize
        block[:] = np.frombuffer(array.data, block.dtype, len(block), offset)

    def own_model() -> Model:
        places = np.flatnonzero(sources == clients_of(content)[slot])
        return models[places[0]] if len(places) else models.weighted_sum()

    store = store_of(content)
    layout = store.layout if store else _layout_of(arrays_in(content)[f"model.{sources[0]}"])
    reader = store.block_reader if store else lambda: nullcontext(read_record)
    models = Models(sources, weights, layout, reader, own_model, generation, cache)
    return models


def _layout_of(record: ArrayRecord) -> Layout:
    return Layout(tuple((name, array.dtype, tuple(array.shape)) for name, array in record.items()))


def record_bytes(content: RecordDict, slots: int) -> list[int]:
    """For each slot, the size of the arrays in a message that are meant for it, without its neighbours' models."""
    sizes = {key: _layout_of(record).nbytes for key, record in arrays_in(content).items()}
    kinds = {key.rpartition(".")[0] if key.rpartition(".")[2].isdecimal() else key for key in sizes}
    kinds -= {"model", "change"}
    return [sum(sizes.get(slot_key(kind, slot), sizes.get(kind, 0)) for kind in kinds) for slot in range(slots)]


class ReplyWriter:
    """Builds a reply slot by slot. Models go back the way they came: by value, or through the shared disk."""

    def __init__(self, request: RecordDict) -> None:
        self.content = RecordDict()
        store = store_of(request)
        self._file = store and LinkedModelFile(store.path.with_name(f"reply-{uuid.uuid4().hex}.bin"), store.layout)

    def add(self, slot: int, metrics: MetricRecord, model: Model | Encoded | None = None) -> None:
        if isinstance(model, Encoded):
            self.content[slot_key("encoded", slot)] = to_record(model.payload)
            self.content[slot_key("reference", slot)] = ConfigRecord({"checksum": model.reference_checksum})
        elif model is not None and self._file and Layout.of(model) == self._file.layout:
            self._file.write(slot, model)
            self.content["reply-file"] = ConfigRecord({"name": self._file.path.name})
        elif model is not None:
            self.content[slot_key("arrays", slot)] = to_record(model)
        self.content[slot_key("metrics", slot)] = metrics

    def add_answer(self, slot: int, answer: Mapping[str, Any]) -> None:
        if arrays := {name: np.asarray(value) for name, value in answer.items() if np.ndim(value)}:
            self.content[slot_key("answer", slot)] = to_record(arrays)
        self.add(slot, MetricRecord({name: float(value) for name, value in answer.items() if name not in arrays}))

    def has_answered(self, slot: int) -> bool:
        return any(slot_key(name, slot) in self.content for name in ("metrics", "failure"))

    def has_sound_metrics(self, slot: int) -> bool:
        """Whether the server will take the slot's word."""
        metrics = metrics_in(self.content).get(slot_key("metrics", slot))
        return metrics is not None and are_sound(metrics) and slot_key("failure", slot) not in self.content

    def fail(self, slot: int, reason: str, by_host: bool = False) -> None:
        """`by_host` says that the machine failed, as with a full disk, and not the client's own work."""
        self.content[slot_key("failure", slot)] = ConfigRecord({"reason": reason, "by-host": by_host})


def are_sound(metrics: Mapping[str, Any]) -> bool:
    return all(map(math.isfinite, metrics.values())) and metrics.get(EXAMPLES, 0) >= 0


def encoded_reply(content: RecordDict, slot: int) -> Encoded | None:
    record = arrays_in(content).get(slot_key("encoded", slot))
    if record is None:
        return None
    return Encoded(from_record(record), str(configs_in(content)[slot_key("reference", slot)]["checksum"]))


def reply_file(content: RecordDict, folder: Path, layout: Layout) -> LinkedModelFile | None:
    record = configs_in(content).get("reply-file")
    name = Path(str(record["name"])).name if record else ""
    return LinkedModelFile(folder / name, layout) if name.startswith("reply-") else None


def array_bytes(content: RecordDict) -> int:
    records = (record for record in content.values() if isinstance(record, ArrayRecord))
    return sum(len(array.data) for record in records for array in record.values())


def store_of(content: RecordDict) -> ModelFile | None:
    record = configs_in(content).get("store")
    if record is None:
        return None
    return LinkedModelFile(Path(str(record["path"])), Layout.from_json(str(record["layout"])))
