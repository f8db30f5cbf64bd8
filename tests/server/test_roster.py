"""Who may host which client, and what a device with its own data gives away."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from fedflower import client_app
from fedflower.base.errors import InputError, RunError
from fedflower.runs.reader import load_run
from fedflower.server import roster
from fedflower.server.run import run_on_grid
from tests.support import in_process
from tests.support.fake_grid import FIRST_NODE, FakeGrid
from tests.support.images import write_images
from tests.support.real_flower import SMALL

pytestmark = pytest.mark.usefixtures("message_identity")


def settings_in(folder, **changes):
    return SMALL | {"num-clients": 3, "fraction-train": 1.0, "output-dir": str(folder), "join-timeout": 0.2} | changes


@pytest.mark.parametrize(
    ("node_config", "message"),
    [
        ({"partition-id": 0}, "both have partition-id 0"),
        ({"partition-id": "two"}, "needs partition-id"),
        ({"datset": "photos"}, "Did you mean 'dataset'"),
        ({"dataset": "/nowhere/photos"}, "partition-id 2.*path of its data does not exist"),
    ],
)
def test_a_wrong_device_is_refused_by_name(tmp_path, node_config, message):
    with pytest.raises(InputError, match=message):
        run_on_grid(FakeGrid(client_app.app, 3, {2: node_config}), settings_in(tmp_path))


def test_too_few_devices_end_the_wait(tmp_path):
    with pytest.raises(RunError, match="no device has partition-id 1, 2"):
        run_on_grid(FakeGrid(client_app.app, 1), settings_in(tmp_path))


def test_a_device_rejoins_under_a_new_node_id_with_its_state(tmp_path):
    def restarts(message, context):
        if context.node_id == FIRST_NODE + 2:
            number = message.content["config"].get("server-round")
            if number == 1:
                away.update(grid.node_configs.pop(FIRST_NODE + 2))
        elif message.content["config"].get("server-round") == 2:
            grid.node_configs[999] = away
        return client_app.app(message, context)

    grid, away = FakeGrid(restarts, 3), {}
    run_on_grid(grid, settings_in(tmp_path, **{"local-rule": "moon"}))
    assert [line["failures"] for line in load_run(tmp_path).metrics] == [{}, {"2": "offline"}, {}, {}]


def test_own_data_stays_on_the_device(tmp_path):
    own, seen = write_images(tmp_path / "own", {"3": 4, "7": 3}, 20), []

    def watched(message, context):
        seen.append((message.content, (reply := client_app.app(message, context)).content))
        return reply

    settings = settings_in(tmp_path / "run", **{"num-clients": 1, "num-server-rounds": 1})
    run_on_grid(FakeGrid(watched, 1, {0: {"dataset": own}}), settings)
    request, reply = seen[-1]
    assert "rows" not in request["task"]
    assert (set(reply), list(reply["arrays"]), reply["metrics"]["num-examples"]) == (
        {"arrays", "metrics"},
        ["weights"],
        7,
    )


def test_devices_spell_a_class_in_any_case(tmp_path):
    own = [{"Cat": 5, "dog10": 5}, {"cat": 5, "dog2": 5}]
    configs = {index: {"dataset": write_images(tmp_path / str(index), counts, 8)} for index, counts in enumerate(own)}
    changes = {"dataset": "devices", "num-clients": 2, "num-server-rounds": 1}
    run_on_grid(FakeGrid(client_app.app, 2, configs), settings_in(tmp_path / "run", **changes))
    run = load_run(tmp_path / "run")
    assert (run.info["classes"], run.metrics[0]["failures"]) == (["Cat", "dog2", "dog10"], {})


def test_a_refused_latecomer_never_displaces_a_device(tmp_path):
    def stumbles(message, context):
        if (context.node_id, message.content["config"].get("server-round")) == (FIRST_NODE, 1):
            grid.node_configs[999] = {"partition-id": 0, "dataset": "/nowhere"}
            raise RuntimeError("flat battery")
        return client_app.app(message, context)

    grid = FakeGrid(stumbles, 3)
    run_on_grid(grid, settings_in(tmp_path))
    assert [line["failed_clients"] for line in load_run(tmp_path).metrics] == [[0], [], [], []]


@pytest.mark.parametrize(
    ("has_ray", "awaited"), [(True, "Ray's workers"), (False, "devices with partition-id 0, 1, 2")]
)
def test_a_long_wait_says_what_it_is_for(tmp_path, monkeypatch, capsys, has_ray, awaited):
    monkeypatch.setattr(roster, "_REMIND_SECONDS", 0)
    monkeypatch.setattr(roster, "sys", SimpleNamespace(modules={"ray"} if has_ray else set()))
    with pytest.raises(RunError):
        run_on_grid(FakeGrid(client_app.app, 0), settings_in(tmp_path))
    assert f"Waiting for {awaited}." in capsys.readouterr().out


def named(*names):
    return {index: {"device-name": name} for index, name in enumerate(names)}


class GridWithLaggard(FakeGrid):
    """The last node's replies come `polls` polls late."""

    def __init__(self, nodes, node_config, polls):
        super().__init__(client_app.app, nodes, node_config)
        self.laggard, self.polls = FIRST_NODE + nodes - 1, polls

    def pull_messages(self, message_ids):
        self.polls -= 1
        late = {key for key, reply in self.replies.items() if reply.metadata.src_node_id == self.laggard}
        return super().pull_messages([key for key in message_ids if self.polls < 0 or key not in late])


def test_a_slow_device_with_anothers_partition_id_is_refused_by_name(tmp_path):
    configs = named("north", "south", "east") | {3: {"device-name": "west", "partition-id": 1}}
    with pytest.raises(InputError, match="south and west both have partition-id 1"):
        run_on_grid(GridWithLaggard(4, configs, polls=10), settings_in(tmp_path, **{"join-timeout": 60}))


def test_one_that_answers_only_after_the_start_is_refused_aloud(tmp_path, capsys):
    configs = named("north", "south", "east") | {3: {"device-name": "west", "partition-id": 1}}
    run_on_grid(GridWithLaggard(4, configs, polls=2), settings_in(tmp_path, **{"join-timeout": 1e-9}))
    said = capsys.readouterr().out
    assert f"no answer has come from node {FIRST_NODE + 3} (online)" in said
    assert said.count("south and west both have partition-id 1") == 1


def test_a_device_that_is_online_but_mute_is_not_called_missing(tmp_path):
    with pytest.raises(RunError, match=rf"no answer has come from node {FIRST_NODE} \(online\).*error 401"):
        run_on_grid(GridWithLaggard(1, {}, polls=10**6), settings_in(tmp_path, **{"num-clients": 1}))


def test_the_key_devices_chooses_who_takes_part_and_in_which_order(tmp_path):
    served = {}

    def watched(message, context):
        if clients := message.content["config"].get("clients"):
            served[context.node_config["device-name"]] = list(clients)
        return client_app.app(message, context)

    changes = {"devices": "East, north", "num-clients": 2, "num-server-rounds": 1}
    run_on_grid(FakeGrid(watched, 3, named("north", "south", "east")), settings_in(tmp_path, **changes))
    assert served == {"east": [0], "north": [1]}


def test_a_misspelled_device_gets_a_hint(tmp_path):
    changes = {"devices": "nroth", "num-clients": 1}
    with pytest.raises(RunError, match=r"the run lacks nroth.*Did you mean 'north'"):
        run_on_grid(FakeGrid(client_app.app, 2, named("north", "south")), settings_in(tmp_path, **changes))


def test_what_devices_say_of_their_data_reaches_the_operator(tmp_path, capsys):
    configs = named("north", "south", "east")
    for index, config in configs.items():
        config["dataset"] = write_images(tmp_path / str(index), {"cat": 5, "dog": 5}, 8)
    for index in (0, 2):
        (tmp_path / str(index) / "cat" / "0.png").write_bytes(b"torn")
    changes = {"dataset": "devices", "skip-unreadable": True, "num-server-rounds": 1, "image-size": 8}
    run_on_grid(FakeGrid(client_app.app, 3, configs), settings_in(tmp_path / "run", **changes))
    assert "On north, east: Left out 1 of 10 rows" in capsys.readouterr().out


def test_a_device_may_not_choose_its_own_scaling_of_deep_images(tmp_path):
    for name, brightest in {"cat": 700, "dog": 3000}.items():
        (tmp_path / "own" / name).mkdir(parents=True)
        for index in range(5):
            pixels = np.linspace(100 + index, brightest, 64).astype(np.uint16).reshape(8, 8)
            Image.fromarray(pixels).save(tmp_path / "own" / name / f"{index}.png")
    configs = {0: {"device-name": "north", "dataset": str(tmp_path / "own")}}
    settings = settings_in(tmp_path / "run", **{"dataset": "devices", "num-clients": 1, "image-size": 8})
    with pytest.raises(InputError, match=r"north.*16-bit or float.*pixel-range"):
        run_on_grid(FakeGrid(client_app.app, 1, configs), settings)


def test_devices_that_cannot_use_their_gpu_say_why(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fedflower.training.device.why_no_gpu", lambda: "The driver is too old.")
    settings = SMALL | {"num-clients": 2, "num-server-rounds": 1}
    in_process.run(tmp_path, settings, devices=[{"device-name": "north"}, {"device-name": "south"}])
    assert capsys.readouterr().out.count("On north, south: Training is on the CPU. The driver is too old.") == 1
