"""Whole private runs, in this process and through real Flower. Opacus checks what they say they have spent."""

import json
import signal
import subprocess
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedflower.privacy.ledger import read_ledger
from fedflower.report import write_report
from fedflower.runs.reader import load_run
from tests.support import in_process
from tests.support.images import write_images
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
def runs(tmp_path_factory):
    return {name: finished(each) for name, each in in_process.run_all(tmp_path_factory.mktemp("dp"), RUNS).items()}


def spent_after(run, turns, count_epsilon=0.15):
    """By the spender that spends most. Only the noise and the noised counts are taken from the ledger."""
    accounts = read_ledger(run.path).values()
    if run.config.dp_level == "client":
        return max(opacus_epsilon([(turn.noise_multiplier, 0.5, turns)]) for turn, _, _ in accounts)
    kinds = {(turn.noise_multiplier, -(-count // run.config.batch_size)) for turn, _, count in accounts}
    return count_epsilon + max(opacus_epsilon([(noise, 1 / batches, turns * batches)]) for noise, batches in kinds)


def assert_opacus_agrees(run, turns):
    told = run.info["privacy"]
    steps = opacus_epsilon([(told["noise_multiplier"], told["sampling_rate"], told["steps"])])
    assert told["epsilon"] == pytest.approx(told.get("count_epsilon", 0) + steps, 0.02)
    assert told["epsilon"] == pytest.approx(spent_after(run, turns), 0.02)
    assert run.metrics[-1]["epsilon"] <= told["epsilon"] <= run.config.dp_epsilon


@pytest.mark.parametrize("name", ["image", "gossip", "scaffold", "client"])
def test_every_round_tells_what_is_spent_and_no_loss(runs, name):
    run = runs[name]
    assert_opacus_agrees(run, 4)
    expected = [spent_after(run, number) for number in (1, 2, 3, 4)]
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


def test_an_extension_needs_more_budget_and_pays_for_it(runs):
    path = runs["again"].path
    longer = {"resume": str(path), "resume-rounds": 40}
    outcomes = in_process.run_all(path.parent, {"refused": longer, "raised": longer | {"dp-epsilon": 3.8}})
    assert "has spent its privacy budget" in outcomes["refused"].error
    run = finished(outcomes["raised"])
    assert 4 < len(run.metrics) < 40
    assert spent_after(run, len(run.metrics) + 1) > 0.99 * 3.8
    assert_opacus_agrees(run, len(run.metrics))


def test_the_report_explains_the_guarantee_and_its_cost(runs, tmp_path):
    write_report([runs["plain"].path, runs["image"].path], tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("One training image", "plain flower-supernode", "fedflower recommend"))
    row = (tmp_path / "report" / "privacy.csv").read_text(encoding="utf-8-sig").splitlines()[1].split(",")
    assert float(row[-1]) == pytest.approx(
        runs["plain"].accuracy()["final"] - runs["image"].accuracy()["final"], abs=1e-4
    )


@pytest.mark.slow
def test_rounds_that_an_interrupt_undoes_are_stated_and_paid_for_again(tmp_path):
    folder, options = tmp_path / "run", as_options(IMAGE | {"num-server-rounds": 30, "checkpoint-every": 30})
    # A shell's background job ignores the signal, and hands that on.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen(
        [*FEDFLOWER, "run", *options, "--out", folder], stdout=subprocess.DEVNULL, preexec_fn=heed
    )
    try:
        wait_for(lambda: rounds_recorded(folder) >= 3)
        process.send_signal(signal.SIGINT)
        process.wait(120)
    finally:
        kill_tree(process)
    lost, accounts = rounds_recorded(folder), read_ledger(folder)
    paid = accounts[0].paid
    assert lost <= paid <= lost + 1 < 30
    assert json.loads((folder / "run.json").read_text())["privacy"]["epsilon"] >= 0.99 * spent_after(
        load_run(folder), lost
    )
    assert_opacus_agrees(load_run(folder), paid)
    run = in_process.resume(folder)
    assert len(run.metrics) == 30 - paid
    assert [each.images for each in read_ledger(folder).values()] == [each.images for each in accounts.values()]
    assert_opacus_agrees(run, 30)


@pytest.mark.slow
def test_real_devices_keep_their_books_their_images_and_their_paths(tmp_path):
    own = {at: {"dataset": write_images(tmp_path / f"site-{at}", {"a": 15, "b": 15 + at}, 8)} for at in range(2)}
    own[0]["dp-epsilon"] = 3.1
    (torn := tmp_path / "site-1" / "b" / "NAME_1961.png").write_bytes(b"torn")
    settings = {"strategy": "gossip", "topology": "full", "num-clients": 2, "num-server-rounds": 2, "local-epochs": 1}
    settings |= {"dataset": "devices", "classes": "a,b", "image-size": 8, "batch-size": 8, "report": False}
    settings |= {"dp-level": "image", "dp-epsilon": 3, "quorum": 0.5}
    with LiveFleet(tmp_path / "fleet", 2, own) as fleet:
        command = ["run", "--superlink", "fleet", *as_options(settings), "--out"]
        refused = fedflower(*command, tmp_path / "refused", env=fleet.env)
        torn.unlink()
        done = fedflower(*command, tmp_path / "run", env=fleet.env)
        assert done.returncode == 0, done.stderr
        (tmp_path / "site-1" / "a" / "0.png").rename(tmp_path / "site-1" / "b" / "moved.png")
        fleet.kill_device(1, sign_out=True)
        fleet.start_device(1)
        longer = ["--rounds", 3, "--set", "dp-epsilon=4", "--superlink", "fleet"]
        resumed = fedflower("resume", tmp_path / "run", *longer, env=fleet.env)
        assert resumed.returncode == 0, resumed.stderr
    assert "1 image cannot be read" in refused.stderr
    assert str(torn) in fleet.device_log(1).read_text()
    on_the_server = [fleet.superlink_log, *filter(lambda path: path.is_file(), fleet.server_dir.rglob("*"))]
    assert any(b"1 image cannot be read" in file.read_bytes() for file in on_the_server)
    assert not any(b"NAME_1961" in file.read_bytes() for file in on_the_server)

    run = load_run(tmp_path / "run")
    assert [line["clients"] for line in run.metrics] == [[0, 1], [0, 1], [1]]
    assert "its own dp-epsilon = 3.1" in run.metrics[2]["failures"]["0"]
    assert spent_after(run, 2) == pytest.approx(3, 0.02)
    for device, (turn, _, count) in read_ledger(run.path).items():
        (entry,) = json.loads((fleet.device_state_dir(device) / "privacy-spent.json").read_text()).values()
        assert entry == {"turns": [[list(turn), 2 + device]], "count": count, "count_epsilon": pytest.approx(0.15)}
