"""A client's end of the exchange: from a message to the model that it received, and from its own to a reply."""

import json
from dataclasses import dataclass, field

import numpy as np
from flwr.app import RecordDict

from fedflower.base.errors import InputError

from ..aggregators import Aggregator, Mean
from ..arrays import NOT_FINITE, Layout, Model, checksum, is_float, part_of, with_part
from ..codecs.base import Compressor, change_between, changed
from ..memory import Memory
from ..mixing import SumCache
from ..model_stack import Models
from .messages import Encoded, has_neighbours, received_models, starting_model


@dataclass
class Mailbox:
    """Serves one client for one round. `state` is what it keeps for the next."""

    content: RecordDict
    slot: int
    state: Model
    aggregator: Aggregator = field(default_factory=Mean)
    compressor: Compressor | None = None
    cache: SumCache | None = None
    handed_on: Model | None = None
    """In a chain, the model of the client before. Of a resident model, what lies beside its weights."""
    has_aggregated: bool = False

    def neighbours(self) -> Models:
        return received_models(self.content, self.slot, self.cache)

    def receive(self) -> Model:
        if self.handed_on is not None:
            return self.handed_on
        if not has_neighbours(self.content, self.slot):
            return starting_model(self.content, self.slot)
        self.has_aggregated = True
        memory, arrays = Memory(self.aggregator), part_of(self.state, "aggregator")
        if arrays:
            memory.load(json.loads(arrays["attributes"].tobytes()), arrays)
        model, arrays = self.aggregator.of_neighbours(self.neighbours()), {}
        stored, unstored = memory.save("aggregator", arrays)
        if unstored:
            raise TypeError(f"{self.aggregator.label} keeps {unstored[0]}, which a client cannot store. Use arrays.")
        if stored:
            arrays["attributes"] = np.frombuffer(json.dumps(stored).encode(), np.uint8)
            self.keep("aggregator", arrays)
        return model

    def send(self, model: Model, rng: np.random.Generator) -> Model | Encoded:
        """With a codec, this is error feedback (Karimireddy et al. 2019): what it loses is added to the next change."""
        if self.aggregator.name != Mean.name and not self.has_aggregated:
            raise InputError("the strategy does not use the run's aggregator, so leave that key out")
        if self.compressor is None:
            return model
        received, lost = starting_model(self.content, self.slot), part_of(self.state, "lost")
        reference = {name: array for name, array in received.items() if name in model}
        change = change_between(Layout.of(reference).conform(model), reference)
        change |= {name: change[name] + array for name, array in lost.items()}
        encoded, arrived = self.encode(change, reference, rng)
        self.keep("lost", {name: change[name] - array for name, array in arrived.items() if is_float(array)})
        return encoded

    def encode(self, change: Model, reference: Model, rng: np.random.Generator) -> tuple[Encoded, Model]:
        """What is sent, and the change as its receivers will see it."""
        assert self.compressor is not None
        if not all(np.isfinite(array).all() for array in change.values()):
            raise FloatingPointError(NOT_FINITE)  # a codec could turn it into plausible numbers
        payload = self.compressor.encode(change, rng)
        return Encoded(payload, checksum(reference)), self.compressor.decode(payload, reference)

    def keep(self, part: str, arrays: Model) -> None:
        self.state = with_part(self.state, part, arrays)


def decoded(encoded: Encoded, reference: Model, compressor: Compressor) -> Model:
    """The receiver's side of `Mailbox.send`."""
    if encoded.reference_checksum != checksum(reference):
        raise ValueError("it was compressed against another model than the server holds for this client")
    return changed(reference, compressor.decode(encoded.payload, reference))
