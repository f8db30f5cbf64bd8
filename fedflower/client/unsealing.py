"""Opens the sealed models in a gossip client's message, so that it can mix them like any others."""

import numpy as np
from flwr.app import RecordDict

from fedflower.base.errors import ProtocolError
from fedflower.blind.identity import Member
from fedflower.blind.sealing import CIPHERTEXT, unseal
from fedflower.blind.statements import digest_of_arrays
from fedflower.protocol.blind import BLIND, FIRST
from fedflower.strategies import Layout, defect, from_record, starting_model, to_record
from fedflower.strategies.transport.messages import has_neighbours, mixture_of
from fedflower.strategies.transport.records import arrays_in


def opened(content: RecordDict, member: Member, last_round: int, layout: Layout) -> RecordDict:
    """The only plain model that it takes is the first, which all peers must agree on, and only as its own."""
    first, mixture = from_record(arrays_in(content)[BLIND])[FIRST].tobytes(), mixture_of(content, 0)
    if not (mixture and has_neighbours(content, 0)):
        if last_round or digest_of_arrays(starting_model(content)) != first:
            raise ProtocolError("it was given a model that no peer has sealed")
        return content
    sources, weights = mixture
    if len(sources) != len(weights) or not (weights.min() >= 0 and abs(weights.sum() - 1) < 1e-5):
        raise ProtocolError("its mixing weights are not those of a mean")
    plain = RecordDict(dict(content))
    for source in np.unique(sources).tolist():
        model = from_record(arrays_in(content)[f"model.{source}"])
        if CIPHERTEXT in model:
            model = unseal(member, last_round, first, source, model)
        elif source != member.client or digest_of_arrays(model) != first:
            raise ProtocolError("it was given a model that no peer has sealed")
        if defect(model, layout):  # the server cannot check it any more
            raise ProtocolError(f"the model of client {source} is not sound")
        plain[f"model.{source}"] = to_record(layout.conform(model))
    return plain
