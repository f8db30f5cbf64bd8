"""A round of FedAvg or SCAFFOLD in which the server gets only the mean."""

from collections.abc import Iterable, Iterator
from functools import partial

from flwr.app import ConfigRecord, Message

from fedflower.blind import model_words
from fedflower.blind.statements import digest_of_arrays
from fedflower.experiment.worker import structure_of
from fedflower.protocol.blind import TRAIN
from fedflower.server.blind.sealed_gossip import SealedGossip
from fedflower.server.blind.sums import MaskedSum
from fedflower.server.hosted_fleet import HostedFleet
from fedflower.strategies import Model, RoundStrategy, Update
from fedflower.strategies.result import EXAMPLES
from fedflower.strategies.transport.exchange import Exchange


def hidden_strategy(fleet: HostedFleet) -> RoundStrategy:
    if fleet.config.traits.uses_graph:
        return SealedGossip(fleet)
    strategy = fleet.experiment.build_strategy(fleet)
    strategy.loop.residence = _MaskedRounds(strategy, fleet)
    return strategy


class _MaskedRounds:
    """It takes over a round's messages from the loop."""

    def __init__(self, strategy: RoundStrategy, fleet: HostedFleet) -> None:
        self._strategy, self._fleet, self._structure = strategy, fleet, structure_of(fleet.experiment.network)

    def messages(self, exchange: Exchange, config: ConfigRecord) -> Iterator[Message]:
        return iter(())

    def combine(self, exchange: Exchange, replies: Iterable[Message]) -> Model | None:
        strategy, number, start = self._strategy, exchange.server_round, self._strategy.global_model()
        if not exchange.asked:
            return None
        adding = MaskedSum(
            strategy.loop.channel,
            self._fleet.run_folder,
            TRAIN,
            digest_of_arrays(start, {}),
            exchange.asked,
            may_fail=True,
        )
        summed = adding.add_up(partial(strategy.payload, number))
        exchange.settle(summed.replies)
        self._fleet.accept_unseen(number, summed.replies.metrics)
        mean = model_words.mean_of(summed.words, start, start, self._structure) if summed.words else None
        # The mean of the mean is the mean, so the strategy needs no code of its own for this.
        reports = summed.replies.metrics.items()
        return strategy.combine(number, (Update(c, mean or start, told[EXAMPLES], told) for c, told in reports))
