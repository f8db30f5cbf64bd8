"""A round's time, against hand calculations and against SimGrid."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from fedflower.clock import sharing
from fedflower.clock.links import Links
from fedflower.clock.rounds import Clock, Transfers
from fedflower.config import Config
from fedflower.topologies import build
from tests.support import ROOT

DEBIANS_PYTHON = "/usr/bin/python3"


def timed(links, down, up, images, strategy="fedavg", topology=None, overhead=0.0):
    clients = np.arange(links.server)
    transfers = Transfers(clients, *(np.broadcast_to(each, len(clients)) for each in (down, up, images)))
    traits = Config.parse({"strategy": strategy}).traits
    return Clock(links, traits, topology, overhead).fields(Transfers.from_json(transfers.to_json()), 2)


def links_of(*parties):
    """Each party is (up, down, latency, speed), and the server is last."""
    return Links(*np.array(parties, dtype=float).T)


def test_a_lone_client_waits_receives_trains_waits_and_sends():
    fields = timed(links_of((10, 50, 0.2, 4), (1e3, 1e3, 0.1, np.inf)), 100, 30, 8, overhead=5)
    assert fields["simulated_seconds"] == pytest.approx(0.3 + 2 + 2 + 0.3 + 3 + 5)
    assert fields["simulated_parts"] == {"server": pytest.approx(0), "site": 5.6, "compute": 2}


def test_a_slow_client_leaves_its_share_of_the_server_to_the_others():
    # Down: 10 and 90 a second, so they are ready at 9 and at 1. Up: the second takes 90 / 5 = 18.
    fields = timed(links_of((90, 10, 0, np.inf), (5, 500, 0, np.inf), (100, 100, 0, np.inf)), 90, 90, 0)
    assert (fields["simulated_seconds"], fields["slowest_client"]) == (pytest.approx(19), 1)


def test_a_thin_server_is_named():
    fields = timed(links_of(*[(100, 100, 0, np.inf)] * 4, (10, 20, 0, np.inf)), 50, 50, 0)
    assert fields["simulated_parts"] == {"server": 200 / 10 + 200 / 20 - 1, "site": 1, "compute": 0}


def test_cyclic_clients_follow_each_other():
    fields = timed(links_of((10, 10, 0, 1), (20, 20, 0, 2), (15, 15, 0, np.inf)), 60, 60, 4, "cyclic")
    assert fields["simulated_seconds"] == pytest.approx(6 + 4 + 6 + 4 + 2 + 4)


def test_gossip_with_direct_links_spares_the_server():
    links = links_of(*[(10, 100, 0, 2)] * 4, (40, 40, 0, np.inf))
    fields = timed(links, 3 * 50, 50, 6, "gossip", build("ring", 4))
    assert fields["simulated_seconds"] == pytest.approx(4 * 150 / 40 + 3 + 50 / 10)
    assert fields["simulated_seconds_direct"] == pytest.approx(2 * 50 / 10 + 3)


def random_links(clients, seed):
    rng = np.random.default_rng(seed)
    up, down = (np.append(10 ** rng.uniform(5, 7, clients), 10 ** rng.uniform(6, 7.5)) for _ in range(2))
    return Links(up, down, rng.uniform(0, 0.2, clients + 1), rng.uniform(50, 500, clients + 1)), rng


def in_simgrid(links, jobs):
    command = [DEBIANS_PYTHON, "-I", ROOT / "tests/support/simgrid_rounds.py"]
    done = subprocess.run(command, input=json.dumps(links.to_json() | {"jobs": jobs}), capture_output=True, text=True)
    if "No module named 'simgrid'" in done.stderr:
        pytest.skip("Debian's python3-simgrid is not installed")
    assert done.returncode == 0, done.stderr
    return np.array(json.loads(done.stdout))


needs_debian = pytest.mark.skipif(not Path(DEBIANS_PYTHON).exists(), reason="SimGrid runs in Debian's Python")


@needs_debian
@pytest.mark.parametrize("seed", range(4))
def test_a_round_through_the_server_takes_as_long_as_in_simgrid(seed):
    links, rng = random_links(30, seed)
    down, up, images = rng.integers(10**5, 10**7, 30), rng.integers(10**5, 10**7, 30), rng.integers(10, 2000, 30)
    jobs = [[[30, c, int(down[c])], images[c] / links.speed[c], [c, 30, int(up[c])]] for c in range(30)]
    fields, ends = timed(links, down, up, images), in_simgrid(links, jobs)
    assert (fields["simulated_seconds"], fields["slowest_client"]) == (pytest.approx(ends.max(), 1e-5), ends.argmax())


@needs_debian
@pytest.mark.parametrize(("most_exact", "tolerance"), [(2000, 1e-4), (100, 0.06)], ids=["exact", "coarse"])
def test_every_transfer_between_neighbours_ends_when_it_does_in_simgrid(monkeypatch, most_exact, tolerance):
    monkeypatch.setattr(sharing, "_MOST_EXACT", most_exact)
    links, rng = random_links(24, 7)
    pairs = np.array([(a, b) for a, b in zip(*build("exp", 24).matrix(1).nonzero(), strict=True) if a != b])
    sizes, (senders, receivers) = rng.integers(10**5, 10**7, len(pairs)), pairs.T
    assert len(pairs) > 100
    starts = links.latency[senders] + links.latency[receivers]
    expected = in_simgrid(links, [[[*pair, size]] for pair, size in zip(pairs.tolist(), sizes.tolist(), strict=True)])
    assert sharing.finishing_times(senders, receivers, sizes, starts, links.up, links.down) == pytest.approx(
        expected, tolerance
    )
