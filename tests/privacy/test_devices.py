"""What leaves a device, what it keeps, and who can read that. The server and the ClientApp run in this process."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedflower.base.errors import InputError, RunError
from fedflower.client import answers, handlers
from fedflower.config import Config
from fedflower.data import load_dataset
from fedflower.privacy.ledger import read_ledger
from fedflower.report import write_report
from fedflower.runs.reader import load_run
from tests.support import in_process
from tests.support.opacus_oracle import opacus_epsilon
from tests.support.real_flower import bits

PLAIN = {
    "dataset": "devices", "num-clients": 2, "fraction-train": 1.0, "num-server-rounds": 2, "local-epochs": 1,
    "image-size": 8, "batch-size": 16, "model": "fedflower.models.probe:probe", "report": False, "join-timeout": 5,
}  # fmt: skip
PRIVATE = PLAIN | {"dp-level": "image", "dp-epsilon": 1.0, "classes": "benign,malignant", "train-only": "head"}
SECRET = "NAME_1961"


def add_photo(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list("/".join(file.parts[-3:]).encode()))
    Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8)).save(file)


def sites(folder, *sizes):
    devices = []
    for name, size in zip(("north", "south"), sizes, strict=True):
        for index in range(size):
            add_photo(folder / "photos" / name / ("benign", "malignant")[index % 2] / f"{index}.png")
        own = {"dataset": folder / "photos" / name, "state-dir": folder / "state" / name}
        devices.append({"device-name": name, **{key: str(path) for key, path in own.items()}})
    return devices


class Wire:
    """All that the server hears, apart from arrays."""

    def __init__(self, before=lambda message: None):
        self.replies, self.before = [], before

    def __call__(self, message, answer):
        self.before(message)
        reply = answer(message)
        content = {} if reply.has_error() else {**reply.content.config_records, **reply.content.metric_records}
        heard = {"error": reply.error.reason} if reply.has_error() else {k: dict(v) for k, v in content.items()}
        self.replies.append((message.metadata.dst_node_id - in_process.FIRST_NODE, heard))
        return reply

    @property
    def text(self):
        return json.dumps(self.replies)

    def reports(self, device):
        return [json.loads(each["config"]["report"]) for at, each in self.replies if at == device and "config" in each]

    def metrics(self, device, having):
        return [each["metrics"] for at, each in self.replies if at == device and having in each.get("metrics", ())]


def is_turn(message, node, number):
    is_theirs = message.metadata.dst_node_id == in_process.FIRST_NODE + node
    return is_theirs and message.content["config"].get("server-round") == number


def test_the_server_hears_one_noised_count_and_pays_for_it(tmp_path):
    devices, wire = sites(tmp_path, 50, 51), Wire()
    in_process.run(tmp_path / "run", PRIVATE | {"test-share": 0.0}, devices=devices, intercept=wire)
    first = read_ledger(tmp_path / "run")
    run = in_process.resume(tmp_path / "run", 3, {"dp-epsilon": 2.0}, devices=devices, intercept=wire)
    spent = []
    for device, (turn, paid, count) in read_ledger(run.path).items():
        assert [told["own_count"] for told in wire.reports(device)] == [None, count, None]
        assert (turn, paid, count) == (first[device].turn, 3, first[device].images)
        assert turn[1:] == (1 / -(-count // 16), -(-count // 16))
        assert {
            (m["num-examples"], m["images"], m["seconds_training"] % 1) for m in wire.metrics(device, "images")
        } == {(count, count, 0)}
        assert 0.05 + opacus_epsilon([(*turn[:2], 2 * turn.steps)]) <= 1.005
        spent.append(0.05 + opacus_epsilon([(*turn[:2], 3 * turn.steps)]))
    assert run.info["privacy"]["epsilon"] == pytest.approx(max(spent), 0.01)
    assert "malignant" not in wire.text


def test_counts_and_fingerprints_differ_from_run_to_run_in_simulation_too(tmp_path):
    devices, wire, settings = sites(tmp_path, 50, 51), Wire(), PRIVATE | {"num-server-rounds": 1, "test-share": 0.0}
    simulated = settings | {
        "dataset": "digits",
        "classes": "",
        "test-share": 0.2,
        "partition": "iid",
        "samples-per-client": 50,
    }
    counts = {"devices": set(), "simulated": set()}
    for attempt in range(4):
        run = in_process.run(tmp_path / f"d{attempt}", settings, devices=devices, intercept=wire)
        counts["devices"].add(tuple(each.images for each in read_ledger(run.path).values()))
        run = in_process.run(tmp_path / f"s{attempt}", simulated)
        counts["simulated"].add(tuple(each.images for each in read_ledger(run.path).values()))
        assert run.metrics[0]["images_trained"] == sum(each.images for each in read_ledger(run.path).values())
    assert min(map(len, counts.values())) > 1
    assert len({told["own_fingerprint"] for told in wire.reports(0)}) == 4


def test_held_out_images_do_not_tell_how_many_train(tmp_path):
    """A photo changes the held-out counts only by being held out itself, so none of them follows from the others."""
    devices, settings = sites(tmp_path, 40, 40), PRIVATE | {"validation-share": 0.2, "num-server-rounds": 1}

    def held_out(name):
        wire = Wire()
        in_process.run(tmp_path / name, settings | {"dp-epsilon": 1000}, devices=devices, intercept=wire)
        (metrics,), count = wire.metrics(0, "tally.test.loss"), wire.reports(0)[-1]["own_count"]
        tallies = [sum(v for k, v in metrics.items() if k.startswith(f"tally.{kind}") and "loss" not in k)
                   for kind in ("test", "validation")]  # fmt: skip
        return np.array([*tallies, count])

    before = held_out("before")
    assert before.sum() == 40
    assert before.all()
    for index in range(40):  # the same photos once more, each of which must fall on the side of its twin
        source = next(Path(devices[0]["dataset"]).glob(f"*/{index}.png"))
        shutil.copy(source, source.with_stem(f"twin-{index}"))
    assert held_out("after").tolist() == (2 * before).tolist()


def test_a_late_device_is_counted_when_it_joins_and_a_spare_one_never(tmp_path):
    north, south = sites(tmp_path, 20, 20)
    spare = north | {"device-name": "spare", "partition-id": 2, "state-dir": str(tmp_path / "spare")}

    def joins(message):
        grid.node_configs[999] = south | {"partition-id": 1}

    grid = in_process.InProcessGrid(devices=[north, spare], intercept=Wire(lambda m: is_turn(m, 0, 1) and joins(m)))
    changes = {"output-dir": str(tmp_path / "run"), "join-timeout": 0.1, "quorum": 0.5, "num-server-rounds": 4}
    in_process.serve(PRIVATE | changes, grid)
    lines = load_run(tmp_path / "run").metrics
    assert lines[-1]["clients"] == [0, 1]
    assert all(line["failures"].get("1", "absent").startswith("absent") for line in lines)
    assert not (tmp_path / "spare" / "privacy-spent.json").exists()


def test_a_device_that_cannot_afford_its_count_tells_none_and_sits_out(tmp_path):
    devices, wire = sites(tmp_path, 20, 20), Wire()
    devices[0]["dp-epsilon"] = 0.04
    run = in_process.run(tmp_path / "run", PRIVATE | {"quorum": 0.5}, devices=devices, intercept=wire)
    assert not any(told["own_count"] for told in wire.reports(0))
    assert "its own dp-epsilon = 0.04" in run.metrics[0]["failures"]["0"]


def test_a_private_run_takes_no_class_name_from_a_device(tmp_path):
    devices = sites(tmp_path, 10, 10)
    with pytest.raises(InputError, match="--set classes="):
        in_process.run(tmp_path / "a", PRIVATE | {"classes": ""}, devices=devices)
    add_photo(Path(devices[0]["dataset"]) / "leprosy" / "0.png")
    with pytest.raises(InputError, match=r"north.*class that the run does not know") as refusal:
        in_process.run(tmp_path / "b", PRIVATE, devices=devices)
    assert "leprosy" not in str(refusal.value)


def spoil_a_photo(folder):
    (folder / "malignant" / f"{SECRET}.png").write_bytes(b"torn")


def name_a_missing_photo(folder):
    rows = "".join(f"{file.relative_to(folder)},{file.parent.name}\n" for file in sorted(folder.glob("*/*.png")))
    (folder / "labels.csv").write_text(f"file,label\n{rows}malignant/{SECRET}.png,malignant\n")


def label_a_photo_twice(folder):
    add_photo(folder / "malignant" / f"{SECRET}.png")
    (folder / "labels.csv").write_text(f"file,label\nmalignant/{SECRET}.png,benign\nmalignant/{SECRET}.png,malignant\n")


def leave_a_table(folder):
    (folder / f"{SECRET}.csv").write_text("a,b\n1,2\n")


@pytest.mark.parametrize(
    ("spoil", "settings", "heard"),
    [
        (spoil_a_photo, PLAIN, "1 image cannot be read (1: not an image in a supported format)"),
        (spoil_a_photo, PRIVATE, "1 image cannot be read (1: not an image in a supported format)"),
        (spoil_a_photo, PLAIN | {"skip-unreadable": True}, "Left out 1 of 11 rows: 1 unreadable"),
        (name_a_missing_photo, PLAIN, "1 image cannot be read (1: no such file)"),
        (label_a_photo_twice, PLAIN, "cannot use its data"),
        (leave_a_table, PLAIN, "a table in its folder is not read"),
    ],
)
def test_the_server_gets_a_count_and_a_cause_and_the_log_the_path(tmp_path, capsys, spoil, settings, heard):
    devices, wire = sites(tmp_path, 10, 10), Wire()
    spoil(Path(devices[0]["dataset"]))
    in_process.run_all(tmp_path, {"run": settings}, devices=devices, intercept=wire)
    assert heard in wire.text
    assert SECRET not in wire.text
    assert str(tmp_path) not in wire.text
    assert SECRET in capsys.readouterr().err


@pytest.mark.parametrize("where", [(answers, "_client"), (handlers, "Visit")], ids=["message", "turn"])
def test_no_exception_carries_a_path_to_the_server(tmp_path, monkeypatch, capsys, where):
    monkeypatch.setattr(*where, lambda *_: (tmp_path / f"{SECRET}.png").read_bytes())
    wire = Wire()
    with pytest.raises(RunError, match="FileNotFoundError: No such file or directory"):
        in_process.run(tmp_path / "run", PLAIN, devices=sites(tmp_path, 10, 10), intercept=wire)
    assert SECRET not in wire.text
    assert SECRET in capsys.readouterr().err


def open_to_others(*folders):
    return [path for folder in folders for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


def test_only_their_owner_can_read_the_cache_and_a_devices_state(tmp_path, monkeypatch, request):
    before = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(before))
    monkeypatch.setenv("FEDFLOWER_CACHE", str(tmp_path / "cache"))
    devices, settings = sites(tmp_path, 10, 10), PRIVATE | {"strategy": "scaffold", "momentum": 0.0}
    in_process.run(tmp_path / "run", settings, devices=devices)
    cache, state = tmp_path / "cache" / "datasets", tmp_path / "state" / "north"
    assert {"fingerprint-key", "privacy-spent.json", "round-2.safetensors"} <= {file.name for file in state.rglob("*")}
    assert open_to_others(cache, state) == []

    (state / "notes.txt").write_text("the user's own")
    for path in (cache, *cache.rglob("*"), *state.rglob("*")):  # as an earlier release left them
        path.chmod(0o755 if path.is_dir() else 0o644)
    load_dataset(Config.parse({"dataset": "digits"}))
    assert open_to_others(cache) == []
    in_process.run(tmp_path / "next", settings, devices=devices)
    assert open_to_others(state) == [state / "notes.txt"]


def test_a_run_keeps_the_images_that_it_began_with(tmp_path):
    devices, settings = sites(tmp_path, 20, 20), PLAIN | {"num-server-rounds": 4}
    in_process.run(tmp_path / "undisturbed", settings, devices=devices)
    folder = Path(devices[0]["dataset"])

    def change(message):
        if is_turn(message, 0, 2):
            add_photo(folder / "benign" / "new.png")
            answers._client_with.cache_clear()  # its trainer has ended

    grid = in_process.InProcessGrid(devices=devices, intercept=Wire(change))
    in_process.serve(settings | {"output-dir": str(tmp_path / "run"), "num-server-rounds": 2}, grid)
    (folder / "benign" / "0.png").unlink()
    shutil.copy(folder / "benign" / "2.png", folder / "malignant" / "1.png")
    later = in_process.run(tmp_path / "later", settings, devices=devices)  # this renews the cache
    run = in_process.resume(tmp_path / "run", 4, devices=devices)
    assert [line["failures"] for line in run.metrics] == [{}] * 4
    assert bits(run.path) == bits(tmp_path / "undisturbed") != bits(later.path)

    shutil.rmtree(tmp_path / "state" / "north")
    with pytest.raises(InputError, match=r"north.*data differs"):
        in_process.resume(tmp_path / "run", 5, devices=devices)


def test_runs_share_one_copy_of_the_images_where_the_cache_is_on_another_disk(tmp_path, monkeypatch):
    def link_on_one_disk(source, target, link=os.link):
        if ("state" in Path(source).parts) != ("state" in Path(target).parts):
            raise OSError(errno.EXDEV, "another disk")
        link(source, target)

    monkeypatch.setattr(os, "link", link_on_one_disk)
    devices = sites(tmp_path, 10, 10)
    for name in ("first", "second"):
        in_process.run(tmp_path / name, PLAIN | {"num-server-rounds": 1}, devices=devices)
    assert [file.stat().st_nlink for file in (tmp_path / "state" / "north").rglob("train.images")] == [2, 2]


def test_a_simulated_worker_that_starts_late_has_the_servers_images(tmp_path):
    folder = Path(sites(tmp_path, 20, 0)[0]["dataset"])
    wire = Wire(lambda message: add_photo(folder / "benign" / "new.png"))
    run = in_process.run(tmp_path / "run", PLAIN | {"dataset": str(folder), "partition": "iid"}, intercept=wire)
    assert [line["failures"] for line in run.metrics] == [{}] * 2


def test_a_score_that_lacks_a_site_names_it(tmp_path, capsys):
    def fails(message):
        if is_turn(message, 1, 3):
            raise RuntimeError("flat battery")

    settings = PLAIN | {"num-server-rounds": 3, "quorum": 0.5, "output-dir": str(tmp_path / "run")}
    summary = in_process.serve(
        settings, in_process.InProcessGrid(devices=sites(tmp_path, 20, 20), intercept=Wire(fails))
    )
    run = load_run(tmp_path / "run")
    rounds = [line for line in capsys.readouterr().out.splitlines() if "accuracy" in line]
    assert ["scored without south" in line for line in rounds] == [False, False, True]
    assert run.unscored() == list(run.scores().unscored) == run.metrics[-1]["unscored"]["test"] == ["south"]
    assert set(run.accuracy().values()) == {run.metrics[-1]["test_accuracy"]}
    assert "The last test score lacks south." in summary
    assert "The last test score lacks south." in write_report([run.path]).read_text()
