"""The one count of a round's bytes. It reads them off the messages, so it holds for any strategy."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, cast

import numpy as np
from flwr.app import RecordDict

from ..result import Traffic
from .choco import RELAY, relayed_to
from .messages import array_bytes, has_neighbours, mixture_of, record_bytes, slot_key

if TYPE_CHECKING:
    from ..base import RoundStrategy
    from ..gossip import Gossip


@dataclass(frozen=True)
class Delivery:
    """What one message brings one client. A model counts even where a shared disk carries it."""

    download: int
    """All that a device would fetch."""
    from_server: int
    """The share that the algorithm needs a server for."""
    peers: Sequence[int] | np.ndarray = ()
    from_peers: Sequence[int] | np.ndarray = ()


class TrafficMeter:
    """Serves one round. Only what reaches a client that then answers is counted."""

    def __init__(self, strategy: "RoundStrategy", server_round: int, model_bytes: int) -> None:
        self._strategy, self._server_round, self._size = strategy, server_round, model_bytes
        self._downloads, self._uploads, self._received = Counter[int](), Counter[int](), Counter[int]()
        self._sent_to_peers = np.zeros(strategy.fleet.num_clients, dtype=np.int64)
        self._from_server = self._relayed = 0

    def relay(self, content: RecordDict) -> None:
        """Note a message or a reply that passes through Flower."""
        self._relayed += array_bytes(content)

    def deliveries(self, content: RecordDict, clients: Sequence[int], is_servers: bool = False) -> dict[int, Delivery]:
        found = {}
        for slot, (client, own) in enumerate(zip(clients, record_bytes(content, len(clients)), strict=True)):
            attached = self._strategy.fleet.attached_bytes(client)
            models = self._models(content, slot, client, own, is_servers)
            found[client] = replace(
                models, download=models.download + attached, from_server=models.from_server + attached
            )
        return found

    def _models(self, content: RecordDict, slot: int, client: int, own: int, is_servers: bool) -> Delivery:
        if slot_key(RELAY, slot) in content:
            from_server, peers, sizes = relayed_to(content, slot, self._size)
            return Delivery(from_server + sum(sizes), from_server, peers, sizes)
        mixture = mixture_of(content, slot)
        download = own + (len(set(mixture[0].tolist())) * self._size if mixture else 0)
        if is_servers or not self._strategy.uses_graph:
            return Delivery(download, download)
        gossip = cast("Gossip", self._strategy)
        if mixture and has_neighbours(content, slot):
            sources = mixture[0]
        elif gossip.store.is_shared:  # the first round stands for the exchange that would follow the last
            sources = np.asarray(gossip.mixing_row(client, self._server_round)[0], dtype=np.int64)
        else:  # a model that the server has made, for which it needed an upload
            return Delivery(download, download + self._size)
        further = own - (0 if mixture else self._size)
        if not gossip.directed and np.array_equal(sources, gossip.graph_row(client, self._server_round)[0]):
            # Peers would take several mixing steps one by one, not know who is missing, and send as much as they get.
            return Delivery(download, further, [client], [int(self._step_degrees[client]) * self._size])
        heard = np.unique(sources[sources != client])
        return Delivery(download, further, heard, np.full(len(heard), self._size))

    def count(self, client: int, delivery: Delivery, upload: int, is_for_the_server: bool = False) -> None:
        from_peers = np.asarray(delivery.from_peers, dtype=np.int64)
        self._downloads[client] += delivery.download
        self._uploads[client] += upload
        # On a graph, what a client sends counts where its peers receive it. An answer goes to no peer.
        with_server = delivery.from_server + upload * (is_for_the_server and self._strategy.uses_graph)
        self._received[client] += with_server + int(from_peers.sum())
        self._from_server += with_server
        self._sent_to_peers[np.asarray(delivery.peers, dtype=np.int64)] += from_peers

    def passes_on(self, client: int, size: int) -> None:
        """So much of a gossip client's answer is for its peers, and not for the server."""
        self._received[client] -= size
        self._from_server -= size

    def traffic(self) -> Traffic:
        traits, clients = self._strategy.traits(), list(self._downloads)
        if traits.is_baseline:  # its models reach the server only to be stored and scored
            nothing = MappingProxyType(dict.fromkeys(clients, 0))
            return Traffic(0, 0, 0, 0, nothing, nothing, self._relayed)
        received, uploaded = self._received.total(), self._uploads.total()
        if traits.uses_graph:
            moved = [self._received[client] + int(self._sent_to_peers[client]) for client in clients]
            by_clients, server, total = 2 * received - self._from_server, self._from_server, received
        else:
            moved = [self._received[client] + self._uploads[client] for client in clients]
            by_clients = received + uploaded
            server, total = (0, uploaded) if traits.sequential else (by_clients, by_clients)
        down, up = MappingProxyType(dict(self._downloads)), MappingProxyType(dict(self._uploads))
        per_client = by_clients // max(1, len(clients))
        return Traffic(per_client, max(moved, default=0), server, total, down, up, self._relayed)

    @cached_property
    def _step_degrees(self) -> np.ndarray:
        return cast("Gossip", self._strategy).topology.step_degrees(self._server_round)
