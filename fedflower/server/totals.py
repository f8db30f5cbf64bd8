"""The sum of the arrays in the clients' answers to one question. In a hidden run, the server gets nothing else."""

from collections.abc import Sequence

import numpy as np

from fedflower.base.errors import RunError
from fedflower.blind.fixed_point import decoded
from fedflower.blind.statements import digest_of_arrays
from fedflower.server.blind.sums import MaskedSum
from fedflower.server.hosted_fleet import HostedFleet
from fedflower.strategies import Model
from fedflower.strategies.result import Replies
from fedflower.strategies.transport.channel import Channel, Payload


def total_of(
    fleet: HostedFleet, channel: Channel, clients: Sequence[int], question: str, payload: Payload, *inputs: Model
) -> tuple[Model, Replies]:
    """`inputs` are the model and the further arrays that the payload holds for every client."""
    if fleet.roster.is_blind:
        summed = MaskedSum(channel, fleet.run_folder, question, digest_of_arrays(*inputs), clients).add_up(payload)
        return decoded(summed.words), summed.replies
    total, exchange = Model(), channel.exchange(clients)
    for client, answer in channel.ask(exchange, question, payload):  # in the order of the clients, for the rounding
        arrays = {name: value for name, value in answer.items() if isinstance(value, np.ndarray)}
        if total and {name: a.shape for name, a in arrays.items()} != {name: a.shape for name, a in total.items()}:
            raise RunError(f"The sums of {fleet.describe([client])} have another shape than the others'.")
        total = {name: total.get(name, 0) + array for name, array in arrays.items()}
    return total, exchange.outcome()
