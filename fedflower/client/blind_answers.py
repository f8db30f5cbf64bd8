"""A client's side of a run that is hidden from its server. Each step is in its journal before its answer leaves."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from filelock import FileLock
from flwr.app import RecordDict

from fedflower.base import owner_only
from fedflower.base.errors import ProtocolError
from fedflower.blind import fixed_point, model_words
from fedflower.blind.journal import Journal
from fedflower.blind.sealing import Readers, seal
from fedflower.blind.statements import digest, digest_of_arrays
from fedflower.blind.summing import FEWEST_SITES, Adverts, ByPeer, Party, Secrets, Survivors, Topic, advertise
from fedflower.client.membership import LEAST_SITES
from fedflower.client.site_images import SiteImages
from fedflower.client.visit import Visit
from fedflower.protocol import blind
from fedflower.protocol.messages import HAS_STATE
from fedflower.strategies import Layout, Model, defect, part_of, starting_model, with_part
from fedflower.strategies.arrays import NOT_FINITE

_NUMBER = "number"


@contextmanager
def journal_of(visit: Visit) -> Iterator[Journal]:
    folder = visit.run.membership.journal_folder(visit.client)
    owner_only.make_folder(folder.parent)
    with FileLock(folder.with_suffix(".lock"), mode=0o600):
        yield Journal(folder, visit.server_round)


class BlindAnswers:
    """`plainly` gives the answer that is to be masked."""

    def __init__(self, visit: Visit, plainly: Callable[[], Mapping[str, Any]]) -> None:
        self._visit, self._plainly, self._images, self._job = visit, plainly, SiteImages(visit), visit.run.job
        self._member = visit.run.membership.member(visit.client, in_a_sum=True)
        self._given = self._images.record(blind.BLIND)

    def answer(self, question: str) -> dict[str, Any]:
        with journal_of(self._visit) as self._journal:
            if question in blind.STEPS:
                return self._step(question)
            request = digest("answer", question, self._visit.client, digest_of_arrays(self._content_and_topic))
            if question == blind.TRAIN and self._job.traits.uses_graph and blind.TOPIC not in self._given:
                stored = self._journal.once(question, request, lambda: self._train(None))
            else:
                stored = self._journal.once(question, request, lambda: self._masked(question))
        numbers = {name: float(value[0]) for name, value in part_of(stored, _NUMBER).items()}
        return with_part(stored, _NUMBER, {}) | numbers

    @property
    def _content_and_topic(self) -> Model:
        return {name: array for name, array in self._given.items() if name in (blind.TOPIC, blind.CONTENT)}

    @property
    def _topic(self) -> Topic:
        topic = Topic.from_array(self._given.get(blind.TOPIC))
        if topic.round != self._visit.server_round:
            raise ProtocolError("the sum is one of another round")
        return topic

    def _named(self, step: str) -> str:
        return f"{self._topic.name}.{step}"

    def _earlier(self, step: str, name: str = blind.CONTENT) -> np.ndarray:
        if (stored := self._journal.read(self._named(step))) is None:
            raise ProtocolError("it has not taken the steps of the sum that come before this one")
        return stored[name]

    def _step(self, question: str) -> dict[str, Any]:
        topic, content = self._topic, self._given.get(blind.CONTENT)

        def once(step: str, request: object, take: Callable[[], Model]) -> Model:
            return self._journal.once(self._named(step), digest(step, topic, self._visit.client, request), take)

        if question == blind.ADVERTISE:
            stored = once("advert", None, self._advertise)
        elif question == blind.SHARE_KEYS:
            adverts = Adverts.from_array(content)
            stored = once("adverts", adverts, lambda: self._with(adverts, self._party(adverts).share_keys()))
        else:
            survivors, received = Survivors.from_array(content), ByPeer.from_array(self._earlier("received"))
            # Whoever has confirmed one list of survivors reveals for no other, and so never both secrets of a peer.
            clients = sorted(set(survivors.clients))
            stored = once("confirmed", clients, lambda: self._confirm(received, survivors))
            if question == blind.REVEAL:
                stored = once("revealed", clients, lambda: self._with(None, self._party().reveal(received, survivors)))
                self._journal.forget(self._named("secrets"))
        return {"answer": stored["answer"]}

    def _advertise(self) -> Model:
        visit, config, is_training = self._visit, self._job.config, self._topic.name == blind.TRAIN
        images = len(visit.rows if is_training else self._images.told_rows)
        weight = int(bool(images) or self._job.traits.uses_graph)
        if is_training and config.weighting == "examples" and "weighting" not in config.unread_keys():
            weight = self._noised_count() if self._job.count_epsilon else images
        self._journal.write(self._named("secrets"), {blind.CONTENT: (secrets := Secrets.make()).to_array()})
        return self._with(None, advertise(self._member, self._topic, secrets, weight, bool(images)))

    def _noised_count(self) -> int:
        """A device signs the count that it has told, and never one that the server names, which could outweigh all."""
        visit, job, budget = self._visit, self._job, self._visit.run.budget
        if budget and visit.run.worker.has_own_data:
            return budget.count(job.run_id, visit.client, len(visit.rows), job.count_epsilon)
        return visit.private_terms[1]

    def _party(self, adverts: Adverts | None = None) -> Party:
        adverts = adverts or Adverts.from_array(self._earlier("adverts"))
        least = max(FEWEST_SITES, int(self._visit.node_config.get(LEAST_SITES, 0)))
        if adverts.by_client and Topic.from_array(self._earlier("advert", blind.TOPIC)) != self._topic:
            raise ProtocolError("the sum is not the one that it has joined")
        return Party(self._member, self._topic, Secrets.from_array(self._earlier("secrets")), adverts.by_client, least)

    def _with(self, request: Adverts | None, answer: Any) -> Model:
        kept = {} if request is None else {blind.CONTENT: request.to_array()}
        return kept | {blind.TOPIC: self._topic.to_array(), "answer": answer.to_array()}

    def _confirm(self, received: ByPeer, survivors: Survivors) -> Model:
        return self._with(None, ByPeer(by_peer={self._visit.client: self._party().confirm(received, survivors)}))

    def _masked(self, question: str) -> Model:
        party, received = self._party(), ByPeer.from_array(self._given.get(blind.CONTENT))
        party.shares_in(received)  # before any work is done or paid for
        if party.topic.name != question or party.topic.inputs != self._inputs(question):
            raise ProtocolError("it was given another question or model than its peers")
        self._journal.once(
            self._named("received"), digest("received", received), lambda: {"content": received.to_array()}
        )
        if question == blind.TRAIN:
            answer = self._train(party)
        else:
            plain = self._plainly()
            arrays = {name: fixed_point.wide(a, len(party.adverts)) for name, a in plain.items() if np.ndim(a)}
            answer = with_part(_numbers(plain), blind.MASKED, arrays)
        return with_part(answer, blind.MASKED, party.masked(part_of(answer, blind.MASKED), received))

    def _inputs(self, question: str) -> bytes:
        content = self._visit.content
        if question == blind.TRAIN and self._job.traits.uses_graph:
            return self._given[blind.FIRST].tobytes()  # which opening the neighbours' models checks
        has_model = "arrays" in content or "mixture" in content
        return digest_of_arrays(starting_model(content) if has_model else {}, self._images.given)

    def _train(self, party: Party | None) -> Model:
        visit, job, began = self._visit, self._job, time.perf_counter()
        task = visit.task()
        paid, mixing = visit.pay(len(task.rows)), time.perf_counter() - began
        trained = visit.run.worker.train(task)
        model = cast(Model, visit.finish(trained, RecordDict()))
        if defect(model, Layout.of(model)) or not np.isfinite(list(trained.metrics.values())).all():
            raise FloatingPointError(NOT_FINITE)
        numbers = trained.metrics | visit.turn.metrics | paid | {"seconds_mixing": mixing, HAS_STATE: visit.has_state}
        answer, is_gossip = _numbers(numbers), job.traits.uses_graph
        if is_gossip:
            readers, first = Readers.from_array(self._given.get(blind.READERS)), self._given[blind.FIRST].tobytes()
            answer |= seal(visit.run.membership.member(visit.client), visit.server_round, first, model, readers.cards)
        if party:
            share = party.share_of_the_weight() if is_gossip or trained.metrics["num-examples"] else 0.0
            start = None if is_gossip else starting_model(visit.content)
            words = model_words.encode(model, start, visit.run.structure, share, len(party.adverts))
            answer = with_part(answer, blind.MASKED, words)
        return answer


def _numbers(answer: Mapping[str, Any]) -> Model:
    return with_part({}, _NUMBER, {name: np.array([x], np.float64) for name, x in answer.items() if not np.ndim(x)})
