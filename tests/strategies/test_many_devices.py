"""Faulty devices on Flower's real link state: each costs its own turn, and is named for what it did."""

import errno
import time
import tracemalloc
from contextlib import suppress

import httpx
import numpy as np
import pytest
from flwr.app import Error, Message, MetricRecord, RecordDict

from fedflower.strategies import FedAvg, Fleet, Gossip, WindowedGrid, to_record
from fedflower.strategies.transport import inbox
from fedflower.topologies import build
from tests.support.link_state import Link

DEADLINE = 120
# What a device does, and how its failure must begin. None means that its model must count.
HABITS = {
    "answers": None,
    "answers at the last moment": None,
    "answers and signs out": None,
    "uploads slowly": None,
    "stays silent": "too slow: online, but no reply",
    "answers late": "too slow: online, but no reply",
    "uploads too slowly": "too slow: online, but its upload",
    "crashes": "ClientApp stopped responding",
    "dies": "offline",
    "dies while uploading": "offline",
    "restarts": "restarted",
}


def trained(server_round, client, size):
    return np.random.default_rng([server_round, client]).normal(size=size)


class Devices(Fleet):
    """Acts out `habits[round - 1][client]`. Ten seconds pass with each poll, once all messages are out."""

    def __init__(self, link, habits, size=5, slow_reader=False):
        super().__init__(len(link.nodes), quorum=0)
        self.link, self.habits, self.size, self.slow_reader = link, habits, size, slow_reader
        self.server_round, self.began, self.is_sending, self.acts = 0, 0.0, True, []
        link.before_poll = self._tick

    def refresh(self, grid):
        for node in set(self.link.nodes) - self.link.alive:
            self.link.log_in(node)
        super().refresh(grid)

    def batches(self, clients):
        if clients:
            self.server_round, self.began, self.is_sending = self.server_round + 1, self.link.now, True
            yield from super().batches(clients)
            with self.link.lock:
                self.acts += [self._act(client) for client in clients]
                self.is_sending = False

    def accept(self, server_round, client, model, content, slot):
        """The slow reader takes its first model long after every message has expired."""
        if self.slow_reader and self.link.now < self.began + 3 * DEADLINE:
            seen = None
            while seen != self.link.now or seen < self.began + DEADLINE:
                seen = self.link.now
                time.sleep(0.05)
            self.link.pass_time(3 * DEADLINE)

    def _tick(self):
        if not self.is_sending:
            self.link.pass_time(10)
            for act in self.acts:
                with suppress(StopIteration):
                    next(act)

    def _act(self, client):
        link, node, began, server_round = self.link, self.hosts[client], self.began, self.server_round
        habit, request = self.habits[server_round - 1][client], self.link.fetch(self.hosts[client])

        def until(seconds):
            while link.now < began + seconds:
                yield

        def reply():
            model = to_record({"w": trained(server_round, client, self.size)})
            content = RecordDict({"arrays": model, "metrics": MetricRecord({"num-examples": 1})})
            return Message(content, reply_to=request)

        last = {"answers at the last moment": DEADLINE - 5, "answers late": DEADLINE + 15}
        yield from until(last.get(habit, 10 * (client % 3)))
        if habit.startswith("answers"):
            link.begin_upload(reply())()
        elif "upload" in habit:
            finish = link.begin_upload(reply())
        elif habit == "crashes":
            link.begin_upload(Message(Error(8, "ClientApp stopped responding."), reply_to=request))()
        elif habit == "restarts":
            link.log_in(node)
        if habit.startswith("dies"):
            link.alive.remove(node)
        elif habit == "answers and signs out":
            yield
            link.alive.remove(node)
            link.state.deactivate_node(node)
        elif habit.startswith("uploads"):
            yield from until(DEADLINE + 35 if "too" in habit else DEADLINE - 30)
            finish()


def play(strategy, link, rounds, size=5, timeout=DEADLINE, **options):
    outcomes = []

    def record(result):
        seconds = link.now - strategy.fleet.began
        outcomes.append((result.training.failures, result.model["w"], seconds))

    grid = WindowedGrid(link.grid, None, poll_seconds=0.001, **options)
    strategy.start(grid, to_record({"w": np.zeros(size)}), rounds, timeout, on_round=record)
    return outcomes


def check(outcomes, habits):
    for server_round, ((failures, model, _), of_round) in enumerate(zip(outcomes, habits, strict=True), 1):
        expected = {client: HABITS[habit] for client, habit in enumerate(of_round) if HABITS[habit]}
        assert {client: why[: len(expected.get(client, why))] for client, why in failures.items()} == expected
        counted = [trained(server_round, client, 5) for client in range(len(of_round)) if client not in expected]
        np.testing.assert_allclose(model, np.mean(counted, axis=0), atol=1e-12)


def strategy_over(kind, fleet):
    if kind == "gossip":
        return Gossip(build("ring", fleet.num_clients), fleet)
    return FedAvg(fleet, fraction_train=1.0)


@pytest.mark.parametrize(("kind", "slow_reader"), [("fedavg", False), ("gossip", False), ("fedavg", True)])
@pytest.mark.slow
def test_of_100_devices_every_reply_that_came_in_time_counts(monkeypatch, kind, slow_reader):
    rounds = 2 if slow_reader else 6
    habits = np.random.default_rng(11).choice([*HABITS, *["answers"] * 10], size=(rounds, 100))
    habits[:, 0] = "answers" if slow_reader else "stays silent"
    link = Link(monkeypatch, 100)
    outcomes = play(strategy_over(kind, Devices(link, habits, slow_reader=slow_reader)), link, rounds)
    check(outcomes, habits)
    assert slow_reader or all(DEADLINE <= seconds <= DEADLINE + 30 for *_, seconds in outcomes)


def test_the_same_holds_on_the_superlinks_database_which_is_left_clean(monkeypatch, tmp_path):
    habits = [list(HABITS), ["answers"] * len(HABITS)]
    link = Link(monkeypatch, len(HABITS), tmp_path / "state.db")
    check(play(strategy_over("fedavg", Devices(link, habits)), link, 2), habits)
    assert (link.state.num_message_ins(), len(link.state.object_store)) == (0, 0)


def test_one_silent_device_of_20_leaves_19(monkeypatch):
    habits, link = [["stays silent", *["answers"] * 19]], Link(monkeypatch, 20)
    check(play(strategy_over("fedavg", Devices(link, habits)), link, 1), habits)


def test_without_a_deadline_no_lost_reply_is_awaited_for_long(monkeypatch):
    habits, link = [["restarts", "dies", "dies while uploading", "answers at the last moment"]], Link(monkeypatch, 4)
    outcomes = play(strategy_over("fedavg", Devices(link, habits)), link, 1, timeout=None, patience=3600)
    check(outcomes, habits)
    assert outcomes[0][2] < 200


def test_a_device_killed_just_before_the_deadline_is_not_called_slow(monkeypatch):
    link = Link(monkeypatch, 2)
    ((failures, *_),) = play(strategy_over("fedavg", Devices(link, [["dies", "answers"]])), link, 1, timeout=40)
    assert failures == {0: "offline: no reply before the deadline, and its heartbeat is overdue"}


def test_replies_that_wait_behind_a_straggler_take_no_memory(monkeypatch, tmp_path):
    size, link = 25_000, Link(monkeypatch, 100)
    devices = Devices(link, [["stays silent", *["answers"] * 99]], size)
    held, tick = [], link.before_poll

    def measure_late_in_the_round():
        if link.now > devices.began + DEADLINE / 2 and not devices.is_sending:
            held.append(tracemalloc.get_traced_memory()[0])
        tick()

    link.before_poll = measure_late_in_the_round
    tracemalloc.start()
    try:
        ((failures, *_),) = play(strategy_over("fedavg", devices), link, 1, size, spool_folder=tmp_path)
    finally:
        tracemalloc.stop()
    assert list(failures) == [0]
    assert max(held) < 20 * size * 8
    assert not any(tmp_path.iterdir())


def test_the_servers_own_full_disk_is_no_devices_fault(monkeypatch):
    def fill(spool, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(inbox._Spool, "append", fill)
    link = Link(monkeypatch, 2)
    with pytest.raises(OSError, match="No space"):
        play(strategy_over("fedavg", Devices(link, [["answers"] * 2])), link, 1)


def test_a_superlink_that_keeps_failing_is_given_five_minutes(monkeypatch):
    link = Link(monkeypatch, 1)
    WindowedGrid(link.grid, None)

    def gives_up_after(seconds, status=500):
        link.now += seconds
        error = httpx.HTTPStatusError("", request=None, response=httpx.Response(status))
        return link.grid._retry_invoker.should_giveup(error)

    assert [gives_up_after(40) for _ in range(9)] == [False] * 8 + [True]
    assert (gives_up_after(3600), gives_up_after(1, status=400)) == (False, True)
