"""What travels in place of a model: the difference from one that both sides have, through a codec."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from ..arrays import Model, is_float, part_of, with_part
from ..part import Configurable

Payload = dict[str, np.ndarray]

_SMALLEST_ENCODED = 32  # values; fewer travel as they are


class Codec(Configurable):
    """Turns a vector into named arrays, and back. The bytes of those arrays are what a run counts.

    Sender and receivers each have their own instance, so `decode` may use only its arguments and the codec's settings.
    What it loses is sent in later rounds. Dormant weights and running statistics never pass through it.
    """

    consensus_step: float = 0.5
    """How far a gossip client moves towards its neighbours in a round. The more a codec loses, the smaller."""

    @abstractmethod
    def encode(self, values: np.ndarray, rng: np.random.Generator) -> Payload:
        """`values` is flat. Draw any randomness from `rng`."""

    @abstractmethod
    def decode(self, payload: Payload, size: int) -> np.ndarray:
        """An estimate of the `size` values."""


class NoCompression(Codec):
    """Models travel whole."""

    name = "none"
    exact_on_fast_path = True
    consensus_step = 1.0

    def encode(self, values: np.ndarray, rng: np.random.Generator) -> Payload:
        return {"values": values}

    def decode(self, payload: Payload, size: int) -> np.ndarray:
        return payload["values"]


@dataclass(frozen=True)
class Compressor:
    """Applies a codec to each array of a change. Integer arrays are counters, so a change holds their new values."""

    codec: Codec

    def encode(self, change: Model, rng: np.random.Generator) -> Payload:
        payload: Payload = {}
        for index, name in enumerate(sorted(change)):
            array = change[name]
            if not self._is_encoded(array):
                payload[str(index)] = array
                continue
            values, exact = array.reshape(-1).copy(), self.codec.structure.untrained_in(name)
            if len(exact):
                payload[str(index)], values[exact] = values[exact], 0
            encoded = {key: np.asarray(value) for key, value in self.codec.encode(values, rng).items()}
            payload = with_part(payload, str(index), encoded)
        return payload

    def decode(self, payload: Payload, like: Model) -> Model:
        change = {}
        for index, name in enumerate(sorted(like)):
            array = like[name]
            if not self._is_encoded(array):
                change[name] = payload[str(index)].reshape(array.shape)
                continue
            values = np.array(self.codec.decode(part_of(payload, str(index)), array.size), dtype=array.dtype)
            if len(exact := self.codec.structure.untrained_in(name)):
                values[exact] = payload[str(index)]
            change[name] = values.reshape(array.shape)
        return change

    @staticmethod
    def _is_encoded(array: np.ndarray) -> bool:
        return is_float(array) and array.size >= _SMALLEST_ENCODED


def change_between(model: Model, reference: Model) -> Model:
    return {name: np.asarray(array - reference[name]) if is_float(array) else array for name, array in model.items()}


def changed(reference: Model, change: Model) -> Model:
    return {name: np.asarray(a + change[name]) if is_float(a) else change[name] for name, a in reference.items()}
