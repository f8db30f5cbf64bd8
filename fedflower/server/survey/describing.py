"""Finds out which devices there are, how many images they have, and how fast they and their links are."""

import time
from collections.abc import Iterator, Sequence

import numpy as np
from flwr.app import ConfigRecord, Error, Message, MessageType
from flwr.serverapp import Grid

from fedflower.base.errors import InputError, RunError
from fedflower.base.seeds import secret_generator
from fedflower.config import Scalar
from fedflower.protocol.ridge import GIVEN
from fedflower.protocol.survey import FACTS, FILLER, MOST_FILLER_BYTES, Describe, FleetFacts, SiteFacts
from fedflower.server.survey.asking import Sites
from fedflower.strategies.transport.inbox import open_inbox

_FIRST_BYTES, _GROWTH = 2**18, 12
_TELLING_SECONDS = 5.0  # a device looks for messages every 3 s, which blurs any shorter transfer
_LEAST_SECONDS = 0.5
_POLL_SECONDS = 0.1


def devices_online(grid: Grid) -> dict[str, Scalar]:
    """The keys that make a run of all devices that are online."""
    names = [node.name for node in grid.get_nodes()]
    if not names:
        raise InputError("No device is online. Start them, or name them with --set devices=A,B to wait for them.")
    return {"devices": ",".join(sorted(names))} if all(names) else {"num-clients": len(names)}


def describe(sites: Sites, request: Describe) -> FleetFacts:
    facts = [
        SiteFacts(
            name=sites.names[client],
            fingerprint=sites.fleet.roster.fingerprints[client],
            training_images=told["training_images"].tolist(),
            held_out_images=int(told["held_out_images"]),
            seconds_per_image=dict(zip(request.models, told["seconds"].tolist(), strict=True)),
        )
        for client, told in sites.ask(FACTS, {})
    ]
    if request.times_links:
        idle = _timed(sites, sites.clients, 0, 0)
        for site, down, up in zip(facts, _speeds(sites, idle, 0), _speeds(sites, idle, 1), strict=True):
            site.download, site.upload = down, up
    devices, is_blind = sites.experiment.config.devices, sites.fleet.roster.is_blind
    return FleetFacts(classes=sites.experiment.classes, sites=facts, devices=devices, is_blind=is_blind)


def _speeds(sites: Sites, idle: dict[int, tuple[float, float]], direction: int) -> list[float]:
    """Bytes per second, down for direction 0 and up for 1. Each site gets more filler until that takes it a while."""
    speeds, clients, size = dict[int, float](), list(sites.clients), _FIRST_BYTES
    while clients:
        timed = _timed(sites, clients, *((0, size) if direction else (size, 0)))
        seconds = {client: timed[client][direction] - idle[client][direction] for client in clients}
        speeds |= {client: size / max(each, _LEAST_SECONDS) for client, each in seconds.items()}
        clients = [client for client in clients if seconds[client] < _TELLING_SECONDS and size < MOST_FILLER_BYTES]
        size = min(size * _GROWTH, MOST_FILLER_BYTES)
    return [speeds[client] for client in sites.clients]


def _timed(sites: Sites, clients: Sequence[int], down: int, up: int) -> dict[int, tuple[float, float]]:
    """Each site's seconds until it had the question, and until its answer was here. Both include its clock's error."""
    given = {"wanted": np.array([up]), "filler": np.frombuffer(secret_generator().bytes(1 + down), np.uint8)}
    exchange, config = sites.channel.exchange(clients), ConfigRecord({**sites.channel.config, "question": FILLER})
    messages = exchange.messages(MessageType.EVALUATE, config, sites.payload({GIVEN: given}), is_servers=True)
    inbox, sent, arrived, held = open_inbox(sites.grid), {}, dict[str, float](), {}
    for message in messages:
        (key,) = sites.grid.push_messages([message])
        sent[key] = time.time()
    deadline = time.monotonic() + sites.experiment.config.join_timeout
    while waiting := sent.keys() - arrived.keys():
        for key, reply in inbox.pull(waiting):
            arrived[key], held[key] = time.time(), reply
        if time.monotonic() > deadline:
            raise RunError("A device has not answered the test of its link. Give the speeds with --set links=FILE.")
        time.sleep(_POLL_SECONDS)

    def replies() -> Iterator[Message]:
        for key in sent:
            if isinstance(reply := held.pop(key)(), Error):
                raise RunError(f"The test of a link has failed: {reply.reason}")
            yield reply

    clocks = {client: told["clock"] for client, told in exchange.answers(replies())}
    return {c: (clocks[c] - sent[key], arrived[key] - clocks[c]) for c, key in zip(clients, sent, strict=True)}
