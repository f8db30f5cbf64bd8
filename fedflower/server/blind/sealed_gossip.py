"""Gossip whose server stores and relays only ciphertext. It learns the mean as a masked sum, where it needs one."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

from fedflower.base.errors import RunError
from fedflower.blind import model_words
from fedflower.blind.identity import Card
from fedflower.blind.sealing import CIPHERTEXT, ENVELOPE, Envelope, Readers
from fedflower.blind.statements import digest_of_arrays
from fedflower.experiment.worker import structure_of
from fedflower.protocol.blind import BLIND, FIRST, READERS, TRAIN
from fedflower.runs.checkpoint import checkpoint_folder
from fedflower.runs.client_states import ClientStates
from fedflower.server.blind.choice import cards_of
from fedflower.server.blind.sums import MaskedSum, journal_for
from fedflower.server.hosted_fleet import HostedFleet
from fedflower.strategies import Gossip, Layout, Model, to_record
from fedflower.strategies.result import Replies
from fedflower.strategies.transport.exchange import Exchange
from fedflower.strategies.transport.messages import Mixture


class SealedGossip(Gossip):
    """The store keeps the first model, for clients that have yet to answer."""

    name, label = Gossip.name, Gossip.label
    stored_as: ClassVar[Mapping[str, str]] = {
        **Gossip.stored_as, "_sealed_rounds": "sealed_rounds", "_readers": "readers", "_cards": "cards",
        "_mean": "mean",
    }  # fmt: skip
    _transient = Gossip._transient | {"_hosted", "_sealed", "_first"}

    def __init__(self, fleet: HostedFleet) -> None:
        assert fleet.experiment.inputs.topology is not None
        super().__init__(fleet.experiment.inputs.topology, fleet)
        self._hosted, self._sealed = fleet, ClientStates(checkpoint_folder(fleet.run_folder) / "sealed")
        self._sealed_rounds: dict[int, int] = {}
        self._readers: dict[int, list[int]] = {}
        self._cards: dict[int, str] = {}
        """They outlast a device's absence, so that it can read its neighbours' models when it is back."""
        self._mean: Model = {}
        self._first = b""
        self.loop.residence = _Rounds(self)

    def begin(self, model: Model) -> None:
        super().begin(model)
        self._first = digest_of_arrays(model)

    def restore(self, snapshot: dict[str, Any], layout: Layout) -> Any:
        arrays = super().restore(snapshot, layout)
        self._first = digest_of_arrays(self.store.read())
        for client, server_round in self._sealed_rounds.items():
            self._sealed.load(client, server_round)
        return arrays

    def stored_model(self) -> Model:
        return self._mean or self.store.read()

    def mixing_row(self, client: int, server_round: int) -> Mixture:
        """A device that has only just joined cannot read what was sealed before its keys were known."""
        sources, weights = self.graph_row(client, server_round)
        return np.where([client in self._readers.get(s, ()) for s in sources.tolist()], sources, client), weights

    def payload(self, server_round: int, clients: list[int]) -> RecordDict:
        (client,), given = clients, {FIRST: np.frombuffer(self._first, np.uint8)}
        if server_round == 1:
            return RecordDict({"arrays": to_record(self.store.read()), BLIND: to_record(given)})
        sources, weights = self.checked_row(client, server_round)
        row = {"sources": sources.astype("<i4").tobytes(), "weights": weights.astype("<f8").tobytes()}
        mixture = ConfigRecord({**row, "generation": f"sealed-{server_round}-{client}", "shared": False})
        content = RecordDict({"mixture": mixture, BLIND: to_record(given)})
        for source in np.unique(sources).tolist():
            sealed = self._sealed.load(source, self._sealed_rounds.get(source, 0))
            content[f"model.{source}"] = to_record(sealed or self.store.read())
        return content

    def sealed_round(self, exchange: Exchange) -> Model | None:
        fleet, number, channel = self._hosted, exchange.server_round, self.loop.channel
        self._update_cards()
        for client, server_round in self._sealed_rounds.items():
            self._sealed.prune(client, server_round)
        payload = partial(self._with_readers, number, self._next_readers(number))

        def keep(client: int, answer: dict[str, Any]) -> None:
            self._sealed.save(client, number, {name: answer[name] for name in (CIPHERTEXT, ENVELOPE)})
            channel.meter.passes_on(client, answer[CIPHERTEXT].nbytes + answer[ENVELOPE].nbytes)

        mean = None
        # The devices seal once, so a resumed round has a mean just where it was to have one at first.
        journal, is_last = journal_for(fleet.run_folder, number), fleet.is_last(number)
        wanted = is_last or fleet.config.evaluates(number) or number in fleet.config.kept_rounds
        if journal.once("mean", b"wanted", lambda: {"wanted": np.array([wanted])})["wanted"][0]:
            adding = MaskedSum(channel, fleet.run_folder, TRAIN, self._first, exchange.asked, may_fail=not is_last)
            summed = adding.add_up(payload, keep, is_servers=False)
            like, structure = self.store.read(), structure_of(fleet.experiment.network)
            replies, mean = summed.replies, summed.words and model_words.mean_of(summed.words, like, None, structure)
            exchange.settle(replies)
        elif is_last:
            raise RunError(f"Round {number} began without a mean of the models, so the run cannot end there. Add one.")
        else:
            for client, answer in channel.ask(exchange, TRAIN, payload, is_servers=False, singly=True):
                keep(client, answer)
            replies = exchange.outcome()
        self._accept(number, replies)
        self._mean = mean or self._mean
        fleet.has_the_model = bool(mean)
        return mean or None

    def _update_cards(self) -> None:
        """A device that has left the roster may read no more, and its last model would be refused."""
        cards = {client: Card.model_validate_json(text) for client, text in self._cards.items()}
        admitted = cards_of(self._hosted.roster, self._hosted.run_folder, cards)
        self._cards = {client: card.model_dump_json() for client, card in admitted.items()}
        self._readers = {client: readers for client, readers in self._readers.items() if client in admitted}

    def _next_readers(self, server_round: int) -> dict[int, Readers]:
        """For each client, those who mix its model in the next round."""
        cards = {client: Card.model_validate_json(text) for client, text in self._cards.items()}
        readers: dict[int, dict[int, Card]] = {client: {} for client in range(self.fleet.num_clients)}
        for reader, card in cards.items():
            for source in self.topology.row(reader, server_round + 1)[0].tolist():
                readers[source][reader] = card
        return {client: Readers(cards=each) for client, each in readers.items()}

    def _with_readers(self, server_round: int, readers: dict[int, Readers], clients: list[int]) -> RecordDict:
        content = self.payload(server_round, clients)
        given = {FIRST: np.frombuffer(self._first, np.uint8), READERS: readers[clients[0]].to_array()}
        content[BLIND] = to_record(given)
        return content

    def _accept(self, server_round: int, replies: Replies) -> None:
        for client in replies.answered:
            self._sealed_rounds[client] = server_round
            self._readers[client] = list(Envelope.from_array(self._sealed.load(client, server_round)[ENVELOPE]).wraps)
        self._hosted.accept_unseen(server_round, replies.metrics)
        self.note_answers(replies.answered, 0.0)
        del self.extra_metrics["consensus_distance"]  # it would take each client's model


class _Rounds:
    def __init__(self, strategy: SealedGossip) -> None:
        self._strategy = strategy

    def messages(self, exchange: Exchange, config: ConfigRecord) -> Iterator[Message]:
        return iter(())

    def combine(self, exchange: Exchange, replies: Iterable[Message]) -> Model | None:
        return self._strategy.sealed_round(exchange)
