"""Checkpoints that go by time. The clients run in this process, so that a test can stop the server at any point."""

import errno
import threading
from itertools import count
from types import SimpleNamespace

import pytest

from fedflower import client_app
from fedflower.base.errors import RunError
from fedflower.runs.checkpoint import Checkpoint
from fedflower.server.hosted_fleet import HostedFleet
from fedflower.server.observers import recorder
from fedflower.server.run import run_on_grid
from tests.support.fake_grid import FakeGrid
from tests.support.real_flower import SMALL, bits, results

pytestmark = pytest.mark.usefixtures("message_identity")

SETTINGS = SMALL | {"num-clients": 2, "strategy": "gossip", "momentum": 0.5, "keep-optimizer": True}
SETTINGS |= {"validation-share": 0.2, "eval-samples": 20, "device": "cpu"}


def run(folder, **settings):
    run_on_grid(FakeGrid(client_app.app, 2), SETTINGS | {"output-dir": str(folder)} | settings)
    return bits(folder), results(folder)


def test_rounds_between_two_checkpoints_have_none_and_the_last_always_has(tmp_path, monkeypatch):
    committed, commit, clock = [], Checkpoint.commit, SimpleNamespace(now=0)
    monkeypatch.setattr(Checkpoint, "commit", lambda self, folder: (committed.append(self.round), commit(self, folder)))
    monkeypatch.setattr(HostedFleet, "round_begins", lambda _, number, __: setattr(clock, "now", 10 * number))
    monkeypatch.setattr(recorder, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    run(tmp_path, **{"checkpoint-seconds": 25, "num-server-rounds": 7})
    assert committed == [0, 3, 6, 7]
    assert len(list(tmp_path.glob("checkpoint/round-*"))) == 1


@pytest.mark.parametrize(("disk_fills", "resumed_after"), [(True, 1), (False, 2)])
def test_a_round_trains_while_the_checkpoint_before_is_written_and_either_can_be_resumed(
    tmp_path, monkeypatch, disk_fills, resumed_after
):
    expected, commit, rounds, third_has_trained = run(tmp_path / "a"), Checkpoint.commit, count(1), threading.Event()

    def slow_commit(checkpoint, folder):
        if checkpoint.round == 2:
            assert third_has_trained.wait(60)
            if disk_fills:
                raise OSError(errno.ENOSPC, "No space left on device")
        commit(checkpoint, folder)

    def round_ended(*_):
        if next(rounds) == 3:
            third_has_trained.set()
            if not disk_fills:
                raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(RunError, match="disk is full" if disk_fills else "of memory"):
        patch.setattr(Checkpoint, "commit", slow_commit)
        patch.setattr(HostedFleet, "round_ended", round_ended)
        run(tmp_path / "b", **{"checkpoint-seconds": 1e-9})
    assert Checkpoint.read(tmp_path / "b").round == resumed_after
    run_on_grid(FakeGrid(client_app.app, 2), {"resume": str(tmp_path / "b")})
    assert (bits(tmp_path / "b"), results(tmp_path / "b")) == expected
