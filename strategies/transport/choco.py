"""Gossip with a codec: CHOCO-SGD (Koloskova, Stich and Jaggi 2019), in its form that needs three models per client.

    x_i = w_i + step * (sum_j a_ij p_j - p_i)      w_i = train(x_i)      q_i = encode(w_i - p_i)      p_i += decode(q_i)

p_i is the client's public model, which is all that the server and the neighbours know of it. The client keeps w_i, p_i
and the sum over its neighbours, which it updates from their q_j. When it has missed a round, or its neighbours have
changed, that sum is out of step, and it gets their public models whole.

    relay.N      slot N's row of the matrix, and how its sum is to be renewed
    change.J     client J's last q_j, by value; or
    changes      where those lie, for a node that shares the server's disk
    own.N        slot N's public model, if it has yet to keep one
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from ..arrays import Layout, Model, checksum, from_record, is_float, model_bytes, part_of, to_record
from ..codecs.base import change_between, changed
from ..model_stack import Models
from ..store import Store
from ..store.array_file import ArrayFile
from .mailbox import Mailbox
from .messages import Encoded, Mixture, pack_mixtures, slot_key, starting_model
from .records import arrays_in, configs_in

RELAY, _INCOMING = "relay", "incoming"
_ALIKE, _CHANGES, _WHOLE = "alike", "changes", "whole"


class ChangeRelay:
    """The server's side. It passes each client's last change on to the neighbours that are in step."""

    stored_as: ClassVar[Mapping[str, str]] = {"rows": "rows", "sizes": "sizes"}
    _transient: ClassVar[frozenset[str]] = frozenset({"_store", "_packed", "_incoming"})

    def __init__(self, store: Store) -> None:
        self.rows: dict[int, str] = {}
        """For each client that has ever answered, the row that its sum follows; empty where that is out of date."""
        self.sizes: dict[int, int] = {}
        """The bytes of each client's last change."""
        self._store = store
        self._packed: dict[int, Mixture] = {}
        self._incoming: dict[int, int] = {}

    def pack(self, rows: dict[int, Mixture], by_reference: bool, first: RecordDict | None) -> RecordDict:
        """`first` holds the model that all clients have, until a round has finished."""
        store = self._store
        self._packed |= rows
        content, changes = first or RecordDict(), store.files.get(RELAY)
        whole, wanted = dict[int, Mixture](), set[int]()
        for slot, (client, row) in enumerate(rows.items()):
            (sources, weights), own_weight = _others(client, row), float(row[1][row[0] == client].sum())
            renewal = _ALIKE if first else _CHANGES if self.rows.get(client) == _identity(client, row) else _WHOLE
            sizes = [self.sizes.get(source, 0) for source in sources.tolist()]
            facts = {"sources": sources.tolist(), "weights": weights.tolist(), "own-weight": own_weight, "sizes": sizes}
            content[slot_key(RELAY, slot)] = ConfigRecord({**facts, "renewal": renewal})
            if renewal == _CHANGES:
                wanted |= self.sizes.keys() & sources.tolist()
            elif renewal == _WHOLE:
                whole |= {slot: (sources, weights)} if len(sources) else {}
                if client not in self.rows:
                    content[slot_key("own", slot)] = to_record(store.read(client))
        content.update(pack_mixtures(whole, store, by_reference) if whole else {})
        if changes and by_reference:
            places = {str(source): changes.index[str(source)] for source in wanted}
            content["changes"] = ConfigRecord({"path": str(changes.path), **places})
        elif changes:
            content.update({f"change.{source}": to_record(changes.get(str(source))) for source in wanted})
        return content

    def round_begins(self) -> None:
        self._store.files[_INCOMING], self._incoming = self._store.open_file(), {}

    def keep(self, client: int, change: Model) -> None:
        """Hold an accepted change for the neighbours' next round."""
        self._store.files[_INCOMING].put(str(client), change)
        self._incoming[client] = model_bytes(change)

    def round_ended(self) -> None:
        changes = self._store.files.pop(_INCOMING)
        if self._incoming:
            self._store.files[RELAY], self.sizes = changes, self._incoming
            in_step = {client: _identity(client, self._packed[client]) for client in self._incoming}
            self.rows = dict.fromkeys(self.rows, "") | in_step


def relayed_to(content: RecordDict, slot: int, model_size: int) -> tuple[int, list[int], list[int]]:
    """The bytes that a slot gets from the server, the neighbours that it hears, and the bytes from each."""
    record = cast(dict[str, Any], configs_in(content)[slot_key(RELAY, slot)])
    if record["renewal"] == _CHANGES:
        return 0, record["sources"], record["sizes"]
    sources = record["sources"] if record["renewal"] == _WHOLE else []
    needs_a_model = record["renewal"] == _ALIKE or slot_key("own", slot) in content
    return model_size * needs_a_model, sources, [model_size] * len(sources)


class ChocoMailbox(Mailbox):
    """The client's side."""

    def neighbours(self) -> Models:
        raise TypeError(
            "With compression, a client has only the sum of its neighbours' models. Set compression = none."
        )

    def receive(self) -> Model:
        assert self.compressor is not None
        record = cast(dict[str, Any], configs_in(self.content)[slot_key(RELAY, self.slot)])
        public = part_of(self.state, "public")
        if record["renewal"] == _ALIKE:
            public = starting_model(self.content, self.slot)
        elif not public:
            public = from_record(arrays_in(self.content)[slot_key("own", self.slot)])
        others, own = self._sum_of_others(record, public), part_of(self.state, "own") or public
        self.keep("public", public)
        self.keep("others", others)
        self._received, step, given_away = {}, self.compressor.codec.consensus_step, 1 - record["own-weight"]
        for name, array in own.items():
            if is_float(array):
                self._received[name] = np.asarray(array + step * (others[name] - given_away * public[name]))
            else:
                self._received[name] = np.asarray(np.maximum(array, others[name]))
        return self._received

    def send(self, model: Model, rng: np.random.Generator) -> Model | Encoded:
        if not hasattr(self, "_received"):
            self.receive()  # the sum must follow every round, even where the method ignores it
        public = part_of(self.state, "public")
        model = {name: array.copy() for name, array in Layout.of(public).conform(model).items()}
        encoded, arrived = self.encode(change_between(model, public), public, rng)
        self.keep("own", model)
        self.keep("public", changed(public, arrived))
        return encoded

    def _sum_of_others(self, record: dict[str, Any], public: Model) -> Model:
        assert self.compressor is not None
        if record["renewal"] == _ALIKE or not record["sources"]:
            return {name: np.asarray(a * sum(record["weights"])) if is_float(a) else a for name, a in public.items()}
        if record["renewal"] == _WHOLE:
            return starting_model(self.content, self.slot)
        total = {name: array.copy() for name, array in part_of(self.state, "others").items()}
        for source, weight in zip(record["sources"], record["weights"], strict=True):
            payload = self._change_of(source)
            for name, array in self.compressor.decode(payload, public).items() if payload else ():
                total[name] = np.asarray(
                    total[name] + weight * array if is_float(array) else np.maximum(total[name], array)
                )
        return total

    def _change_of(self, source: int) -> Model | None:
        """A neighbour that missed the last round has no change."""
        if (record := arrays_in(self.content).get(f"change.{source}")) is not None:
            return from_record(record)
        places = cast(dict[str, str], configs_in(self.content).get("changes", {}))
        return ArrayFile(Path(places["path"]), places).get(str(source)) if str(source) in places else None


def _others(client: int, row: Mixture) -> Mixture:
    return row[0][row[0] != client], row[1][row[0] != client]


def _identity(client: int, row: Mixture) -> str:
    return checksum(dict(zip("ab", _others(client, row), strict=True)))
