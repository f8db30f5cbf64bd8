"""A round's time, from what each client received, trained on and sent."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedflower.base.text import printable
from fedflower.clock.links import Links
from fedflower.clock.sharing import finishing_times

if TYPE_CHECKING:
    from fedflower.strategies import Traits
    from fedflower.topologies import Topology

CAUSES = {"server": "the server's link", "site": "a site's link", "compute": "a site's computing"}


@dataclass(frozen=True, eq=False)
class Transfers:
    """The bytes of the clients that answered, counted as a device would get and send them, through the server."""

    clients: np.ndarray
    down: np.ndarray
    up: np.ndarray
    images: np.ndarray
    exchanges: int = 1
    """A masked sum takes five, and each waits for the farthest client."""

    def to_json(self) -> dict[str, Any]:
        """One number stands for a list of equal ones."""
        lists = {name: values.tolist() for name, values in vars(self).items() if name != "exchanges"}
        short = {name: xs[0] if name != "clients" and len(set(xs)) == 1 else xs for name, xs in lists.items()}
        return short | ({"exchanges": self.exchanges} if self.exchanges > 1 else {})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        shape, names = len(stored["clients"]), ("clients", "down", "up", "images")
        clients, down, up, images = (np.broadcast_to(np.array(stored[name], dtype=np.int64), shape) for name in names)
        return cls(clients, down, up, images, stored.get("exchanges", 1))


@dataclass(frozen=True)
class Clock:
    links: Links
    traits: "Traits"
    topology: "Topology | None" = None
    overhead: float = 0.0

    def fields(self, transfers: Transfers, server_round: int) -> dict[str, Any]:
        """The times for a round's line of metrics.jsonl. Pooled training has none, since its images would travel."""
        if self.traits.pools_data:
            return {}
        parts, slowest = self._through_the_server(transfers)
        farthest = float(self.links.latency[transfers.clients].max(initial=0) + self.links.latency[-1])
        parts["site"] += 2 * farthest * (transfers.exchanges - 1)
        fields = {
            "simulated_seconds": sum(parts.values()) + self.overhead,
            "simulated_parts": {cause: float(f"{seconds:.6g}") for cause, seconds in parts.items()},
            "slowest_client": slowest,
        }
        if self.topology is not None:
            fields["simulated_seconds_direct"] = self._between_neighbours(transfers, server_round) + self.overhead
        return fields

    def _through_the_server(self, transfers: Transfers) -> tuple[dict[str, float], int | None]:
        """The seconds of the client that ends last, by cause. What its own link does not explain is the server's."""
        links, clients = self.links, transfers.clients
        if not len(clients):
            return dict.fromkeys(CAUSES, 0.0), None
        computing, latency = transfers.images / links.speed[clients], links.latency[clients] + links.latency[-1]
        wait_down, wait_up = latency * (transfers.down > 0), latency * (transfers.up > 0)
        own_link = wait_down + transfers.down / links.down[clients] + wait_up + transfers.up / links.up[clients]
        if self.traits.sequential:
            ends = wait_down + transfers.down / np.minimum(links.down[clients], links.up[-1]) + computing
            ends += wait_up + transfers.up / np.minimum(links.up[clients], links.down[-1])
        else:
            server = np.full(len(clients), links.server)
            ready = finishing_times(server, clients, transfers.down, wait_down, links.up, links.down)
            ends = finishing_times(clients, server, transfers.up, ready + computing + wait_up, links.up, links.down)
        last = int(ends.argmax())
        counted = slice(None) if self.traits.sequential else slice(last, last + 1)
        parts = {"server": np.maximum(0, ends - own_link - computing), "site": own_link, "compute": computing}
        return {cause: float(seconds[counted].sum()) for cause, seconds in parts.items()}, int(clients[last])

    def _between_neighbours(self, transfers: Transfers, server_round: int) -> float:
        """Each client gets what its neighbours would upload, and then trains. Mixing steps follow each other."""
        assert self.topology is not None
        links, steps, seconds = self.links, self.topology.steps, 0.0
        sizes = np.zeros(links.server, dtype=np.int64)
        sizes[transfers.clients] = transfers.up
        for step in range(1, steps + 1):
            receivers, senders = replace(self.topology, steps=1).matrix((server_round - 1) * steps + step).nonzero()
            travels = (receivers != senders) & (sizes[senders] > 0) & (sizes[receivers] > 0)
            receivers, senders, ready = receivers[travels], senders[travels], np.zeros(links.server)
            starts = links.latency[senders] + links.latency[receivers]
            ends = finishing_times(senders, receivers, sizes[senders], starts, links.up, links.down)
            np.maximum.at(ready, receivers, ends)
            if step == steps:
                ready[transfers.clients] += transfers.images / links.speed[transfers.clients]
            seconds += float(ready.max())
        return seconds


def bottleneck_of(rounds: Sequence[tuple[Mapping[str, Any], str]], traits: "Traits") -> tuple[str, str]:
    """The cause that takes the most time, and a phrase that names it. A round is its fields and its slowest site."""
    seconds, by_site = Counter[str](), Counter[str]()
    for fields, _ in rounds:
        seconds.update(fields["simulated_parts"])
    if not seconds.total():
        return "", ""
    ((cause, most),) = seconds.most_common(1)
    for fields, site in rounds:
        by_site[site] += fields["simulated_parts"][cause]
    site, share = by_site.most_common(1)[0]
    is_one_site = cause != "server" and share > most / 2 and not traits.sequential
    where = f", mostly at {'client ' * site.isdecimal()}{printable(site)}" if is_one_site else ""
    return cause, f"{CAUSES[cause]}{where} ({most / seconds.total():.0%} of the time)"
