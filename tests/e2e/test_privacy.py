"""Private runs through real Flower. Opacus checks what they say they have spent."""

import json
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedflower.privacy.ledger import read_ledger
from fedflower.report import write_report
from fedflower.runs.reader import load_run
from tests.support.data_sets import write_images
from tests.support.live_fleet import LiveFleet, kill_tree
from tests.support.opacus_oracle import opacus_epsilon
from tests.support.real_flower import (
    FEDFLOWER,
    SMALL,
    as_options,
    bits,
    fedflower,
    finished,
    rounds_recorded,
    wait_for,
)

# 30 images in batches of 10 are 3 steps a round, at a sampling rate of a third.
PLAIN = SMALL | {"batch-size": 10, "fraction-train": 1.0, "normalization": "half", "dirichlet-disjoint": True}
IMAGE = PLAIN | {"dp-level": "image", "dp-epsilon": 3.0}
CLIENT = PLAIN | {"dp-level": "client", "dp-epsilon": 3.0, "fraction-train": 0.5, "quorum": 0.0}
STILL = CLIENT | {"learning-rate": 1e-12, "dp-clip": 0.01, "num-server-rounds": 1, "dropout-rate": 0.5}
RUNS = {
    "plain": PLAIN,
    "image": IMAGE,
    "again": IMAGE,
    "gossip": IMAGE | {"strategy": "gossip", "topology": "ring", "compression": "int8", "local-rule": "fedprox"},
    "scaffold": IMAGE | {"strategy": "scaffold", "cohort-size": 2},
    "client": CLIENT | {"dropout-rate": 0.3},
    "still": STILL,
    "still-again": STILL,
}


@pytest.fixture(scope="module")
def runs(flower, tmp_path_factory):
    return {name: finished(each) for name, each in flower.run_all(tmp_path_factory.mktemp("dp"), RUNS).items()}


def assert_opacus_agrees(run, rate, steps):
    told = run.info["privacy"]
    assert (told["sampling_rate"], told["steps"]) == (pytest.approx(rate), steps)
    assert told["epsilon"] == pytest.approx(opacus_epsilon([(told["noise_multiplier"], rate, steps)]), 0.02)
    assert run.metrics[-1]["epsilon"] <= told["epsilon"] <= run.config.dp_epsilon


@pytest.mark.parametrize(
    ("name", "rate", "steps"), [("image", 1 / 3, 3), ("gossip", 1 / 3, 3), ("scaffold", 1 / 3, 3), ("client", 0.5, 1)]
)
def test_every_round_tells_what_is_spent_and_no_loss(runs, name, rate, steps):
    run = runs[name]
    assert_opacus_agrees(run, rate, 4 * steps)
    noise = run.info["privacy"]["noise_multiplier"]
    expected = [opacus_epsilon([(noise, rate, number * steps)]) for number in (1, 2, 3, 4)]
    assert [line["epsilon"] for line in run.metrics] == pytest.approx(expected, 0.02)
    assert expected[-1] == pytest.approx(3, 0.02)
    withheld = ("train_loss", "received_loss", "generalization_gap", "client_signals")
    assert not any(line.get(field) for line in run.metrics for field in withheld)


def test_the_seed_does_not_repeat_a_private_run(runs):
    assert bits(runs["image"].path) != bits(runs["again"].path)


def test_the_servers_noise_has_its_spread_whoever_answers(runs):
    one, other = (load_file(runs[name].path / "model.safetensors") for name in ("still", "still-again"))
    difference = np.concatenate([(one[name] - other[name]).ravel() for name in one])
    spread = runs["still"].info["privacy"]["noise_multiplier"] * 0.01 / 2
    assert difference.std() == pytest.approx(np.sqrt(2) * spread, 6 / np.sqrt(len(difference)))


def test_an_extension_needs_more_budget_and_pays_for_it(flower, runs):
    path = runs["again"].path
    longer = {"resume": str(path), "resume-rounds": 40}
    outcomes = flower.run_all(path.parent, {"refused": longer, "raised": longer | {"dp-epsilon": 3.8}})
    assert "has spent its privacy budget" in outcomes["refused"].error
    run, noise = finished(outcomes["raised"]), runs["again"].info["privacy"]["noise_multiplier"]
    affordable = max(count for count in range(4, 40) if opacus_epsilon([(noise, 1 / 3, 3 * count)]) <= 3.8)
    assert len(run.metrics) == affordable > 4
    assert_opacus_agrees(run, 1 / 3, 3 * affordable)


def test_the_report_explains_the_guarantee_and_its_cost(runs, tmp_path):
    write_report([runs["plain"].path, runs["image"].path], tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("One training image", "no secure aggregation", "fedflower recommend"))
    row = (tmp_path / "report" / "privacy.csv").read_text(encoding="utf-8-sig").splitlines()[1].split(",")
    assert float(row[-1]) == pytest.approx(
        runs["plain"].accuracy()["final"] - runs["image"].accuracy()["final"], abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "rate", "steps"), [(IMAGE, 1 / 3, 3), (CLIENT, 0.5, 1)], ids=["image", "client"])
def test_rounds_that_a_kill_undoes_are_paid_for_again(flower, tmp_path, settings, rate, steps):
    folder, options = tmp_path / "run", as_options(settings | {"num-server-rounds": 30, "checkpoint-every": 30})
    process = subprocess.Popen([*FEDFLOWER, "run", *options, "--out", folder], stdout=subprocess.DEVNULL)
    try:
        wait_for(lambda: rounds_recorded(folder) >= 3)
    finally:
        kill_tree(process)
    lost, paid = rounds_recorded(folder), max(count for _, count in read_ledger(folder).values())
    assert lost <= paid <= lost + 1 < 30
    run = finished(flower.run_all(tmp_path, {"resumed": {"resume": str(folder)}})["resumed"])
    assert len(run.metrics) == 30 - paid
    assert_opacus_agrees(run, rate, 30 * steps)


@pytest.mark.slow
def test_real_devices_gossip_privately_and_keep_their_own_books(tmp_path):
    sizes, own = (8, 12, 20), {}
    for device, size in enumerate(sizes):
        write_images(tmp_path / f"site-{device}", " ".join(f"{'ab'[row % 2]}/{row}.png" for row in range(size)))
        own[device] = {"dataset": str(tmp_path / f"site-{device}")}
    own[0]["dp-epsilon"] = 3.1
    write_images(tmp_path / "server", " ".join(f"{'ab'[row % 2]}/{row}.png" for row in range(20)))
    settings = {"strategy": "gossip", "topology": "ring", "num-clients": 3, "num-server-rounds": 2, "local-epochs": 1}
    settings |= {"dataset": tmp_path / "server", "batch-size": 4, "dp-level": "image", "dp-epsilon": 3, "report": False}
    with LiveFleet(tmp_path / "fleet", 3, own) as fleet:
        command = ["run", "--superlink", "fleet", *as_options(settings), "--out"]
        done = fedflower(*command, tmp_path / "run", env=fleet.env)
        assert done.returncode == 0, done.stderr
        fedflower(*command, tmp_path / "second", "--set", "num-server-rounds=1", "--set", "quorum=0.5", env=fleet.env)
        books = [json.loads(next(fleet.device_state_dir(d).rglob("privacy-spent.json")).read_text()) for d in range(3)]
    run, second = load_run(tmp_path / "run"), load_run(tmp_path / "second")
    assert [line["clients"] for line in run.metrics] == [[0, 1, 2]] * 2
    for device, (turn, count) in read_ledger(run.path).items():
        assert (turn.sampling_rate, turn.steps * count) == (4 / sizes[device], 2 * sizes[device] // 4)
        assert opacus_epsilon([(*turn[:2], turn.steps * count)]) == pytest.approx(3, 0.02)
        assert [[list(turn), 2]] in books[device].values()
    assert "its own dp-epsilon = 3.1" in second.metrics[0]["failures"]["0"]
    assert [len(book) for book in books] == [1, 2, 2]
