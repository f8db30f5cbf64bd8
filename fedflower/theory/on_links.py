"""What a links table says about the options of an advice."""

from statistics import fmean

import numpy as np

from fedflower.base.seeds import generator
from fedflower.clock.links import Links
from fedflower.clock.rounds import Clock, Transfers
from fedflower.config import Config
from fedflower.theory.advice import Option
from fedflower.topologies import build

_SAMPLES = 20


def server_factor_of(links: Links) -> float:
    """How many median clients the server's link can serve at their full speed, in both directions."""
    factors = links.up[-1] / np.median(links.down[:-1]), links.down[-1] / np.median(links.up[:-1])
    return float(min(*factors, links.server))


def round_seconds(option: Option, links: Links, model_bytes: int, images: int) -> float:
    """The time of an average round after the first, through the server, with `images` trained at each client."""
    count = links.server
    config = Config.parse({**option.settings, "num-clients": count})
    if config.traits.uses_graph:
        topology = build(config.topology, count, degree=config.topology_degree)
        rounds = [(np.arange(count), np.diff(topology.matrix(2).indptr))]
    else:
        rng = generator(0, "advice")
        samples = range(1 if option.connections == count else _SAMPLES)
        rounds = [(rng.choice(count, option.connections, replace=False), np.ones(option.connections)) for _ in samples]
    clock, times = Clock(links, config.traits), []
    for clients, models in rounds:
        each = np.ones(len(clients))
        transfers = Transfers(clients, float(model_bytes) * models, model_bytes * each, images * each)
        times.append(clock.fields(transfers, 2)["simulated_seconds"])
    return fmean(times)
