"""Twelve real devices, of which one uploads too slowly and one is killed."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import ROOT
from tests.support.live_fleet import LiveFleet, write_app
from tests.support.real_flower import wait_for

pytestmark = pytest.mark.slow

DEVICES, THROTTLED, KILLED = 12, 0, 1
DEADLINE, BYTES_PER_SECOND = 75, 45_000

# The real strategy and grid.
APP = f"""
import json, time
from pathlib import Path

import numpy as np
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid, context):
    from fedflower.strategies import FedAvg, Fleet, WindowedGrid, to_record

    fleet, rounds, times = Fleet({DEVICES}), [], [time.monotonic()]
    fleet.hosts = {{int(node.name.removeprefix("device-")): node.node_id for node in grid.get_nodes()}}
    strategy = FedAvg(fleet, fraction_train=1.0)

    def record(result):
        times.append(time.monotonic())
        mean = result.model["w"].mean()
        rounds.append({{"seconds": times[-1] - times[-2], "failures": dict(result.training.failures), "mean": mean}})
        Path("rounds.json").write_text(json.dumps(rounds))

    strategy.start(WindowedGrid(grid, None), to_record({{"w": np.zeros(500_000)}}), 2, {DEADLINE}, on_round=record)
"""

# In place of the gate and of training, a device answers with a 4 MB model of one number.
# That number is new each time, since Flower would not upload an array that it already holds.
STAND_IN = """
import sys

if sys.orig_argv[2:4] == ["site", "serve"]:
    import numpy as np
    from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
    from fedflower.site.keeper import Keeper

    def answer(keeper, run, kind, fetch):
        number = 100.0 * fetch()["config"]["server-round"] + keeper._node_config["partition-id"]
        model = ArrayRecord({"w": Array(np.full(500_000, number))})
        return RecordDict({"arrays": model, "metrics": MetricRecord({"num-examples": 1})})

    Keeper.answer = answer
"""


def test_the_deadline_holds_and_every_reply_that_came_in_time_counts(tmp_path):
    app = write_app(tmp_path / "dozen", APP)
    (hooks := tmp_path / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(STAND_IN)
    environment = {"PYTHONPATH": f"{hooks}:{ROOT}"}
    with (
        ThreadPoolExecutor() as pool,
        LiveFleet(tmp_path / "live", DEVICES, env=environment, relayed=[THROTTLED, KILLED]) as fleet,
    ):
        for link in fleet.links.values():
            link.up.bytes_per_second = BYTES_PER_SECOND
        run = pool.submit(fleet.flwr, "run", app, "fleet", "--stream", timeout=4 * DEADLINE)
        wait_for(lambda: run.done() or fleet.links[KILLED].counted()[0] > 200_000)
        fleet.kill_device(KILLED)
        result = fleet.server_dir / "rounds.json"
        wait_for(lambda: run.done() or result.exists())
        fleet.links[THROTTLED].up.bytes_per_second = float("inf")
        assert "Traceback" not in run.result().stdout, run.result().stdout

    first, second = json.loads(result.read_text())
    assert DEADLINE <= first["seconds"] < DEADLINE + 10
    assert {int(client): why.partition(":")[0] for client, why in first["failures"].items()} == {
        THROTTLED: "too slow",
        KILLED: "offline",
    }
    assert "upload" in first["failures"][str(THROTTLED)]
    assert first["mean"] == pytest.approx(100 + sum(range(2, DEVICES)) / (DEVICES - 2))

    # The throttled device's link has recovered, and nobody waits for the dead one.
    assert list(second["failures"]) == [str(KILLED)]
    assert second["mean"] == pytest.approx(200 + sum(range(2, DEVICES)) / (DEVICES - 1))
    assert second["seconds"] < DEADLINE
