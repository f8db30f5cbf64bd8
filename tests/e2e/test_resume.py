"""Stored runs: the format-1 fixture, refusals that change nothing, a full disk, and SIGKILL."""

import errno
import os
import shutil
import subprocess

import pytest

import fedflower as api
from fedflower.analysis import evaluate
from fedflower.base.errors import InputError, RunError
from fedflower.runs.checkpoint import Checkpoint
from fedflower.runs.reader import load_run
from fedflower.strategies import ModelFile
from tests.support import ROOT, in_process
from tests.support.live_fleet import kill_tree
from tests.support.plugins import faulty
from tests.support.real_flower import (
    FEDFLOWER,
    SMALL,
    as_options,
    bits,
    fedflower,
    finished,
    results,
    rounds_recorded,
    snapshot,
    wait_for,
)

FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"
STATEFUL = SMALL | {"fraction-train": 1.0, "momentum": 0.5, "keep-optimizer": True}


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


def flip_a_bit(folder, pattern):
    file = next(folder.glob(pattern))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "edited": (lambda run: edit(run / "config.toml", "seed = 0", "seed = 1"), "seed was 0, and is now 1"),
    "other-data": (lambda run: edit(run / "run.json", '"fingerprint": "', '"fingerprint": "0'), "not the data"),
    "newer": (lambda run: edit(run / "run.json", '"format_version": 1', '"format_version": 2'), "Upgrade fedflower"),
    "no-manifest": (lambda run: (run / "checkpoint/manifest.json").unlink(), "checkpoint is damaged"),
    "manifest": (lambda run: edit(run / "checkpoint/manifest.json", '"round": 2', '"round": 1'), "manifest.json"),
    "models": (lambda run: flip_a_bit(run, "checkpoint/round-*.bin"), "differs from what was written"),
    "initial": (lambda run: flip_a_bit(run, "checkpoint/initial.*"), "initial.safetensors"),
    "state": (lambda run: flip_a_bit(run, "checkpoint/state/client-1/*"), "state of client 1"),
    "partition": (lambda run: edit(run / "partition.json", "[[", "[[1, "), "partition.json"),
    "metrics": (lambda run: (run / "metrics.jsonl").write_text(""), "lacks some of the 2 finished rounds"),
}


@pytest.fixture(scope="module")
def attempts(tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("resume"), {}
    for name in ("intact", "given", *DAMAGE):
        shutil.copytree(FORMAT_1, folder / name)
        if name in DAMAGE:
            DAMAGE[name][0](folder / name)
        before[name] = snapshot(folder / name)
    with open(folder / "intact" / "metrics.jsonl", "a") as file:
        file.write('{"round": 3, "seco')
    queue = {name: {"resume": str(folder / name), "resume-rounds": 4} for name in before}
    queue["given"]["learning-rate"] = 0.5
    return folder, before, in_process.run_all(folder, queue)


def test_a_run_of_format_1_opens_whole_and_goes_on(attempts):
    stored, extended = load_run(FORMAT_1), finished(attempts[2]["intact"])
    assert (stored.config.strategy, stored.config.local_rule, len(stored.partition)) == ("gossip", "moon", 2)
    assert evaluate(stored).accuracy == pytest.approx(stored.accuracy()["final"], abs=0.003)
    assert extended.metrics[:2] == stored.metrics
    assert [(line["round"], line["clients"]) for line in extended.metrics[2:]] == [(3, [0, 1]), (4, [0, 1])]
    assert extended.accuracy()["final"] > stored.accuracy()["final"] > 0.5


@pytest.mark.parametrize("name", ["given", *DAMAGE])
def test_a_refusal_names_its_cause_and_changes_nothing(attempts, name):
    folder, before, outcomes = attempts
    assert (DAMAGE[name][1] if name in DAMAGE else "learning-rate was 0.1, and is now 0.5") in outcomes[name].error
    assert snapshot(folder / name) == before[name]


def test_a_finished_run_is_left_alone_and_cannot_shrink(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    assert "has finished all its 2 rounds" in fedflower("resume", folder).stdout
    with pytest.raises(InputError, match="cannot end at 1"):
        api.resume(folder, rounds=1)


@pytest.mark.parametrize(("owner", "function"), [(ModelFile, "write"), (os, "fsync")])
@pytest.mark.slow
def test_a_full_disk_at_any_write_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch, owner, function):
    settings = SMALL | {"num-clients": 2, "strategy": "gossip", "num-server-rounds": 3}
    devices = [{}, {}]
    in_process.run(tmp_path / "unbroken", settings, devices=devices)
    real = getattr(owner, function)
    for successes in range(4):
        folder, calls = tmp_path / str(successes), []

        def fills_up(*arguments, folder=folder, calls=calls, successes=successes):
            if rounds_recorded(folder) >= 1:
                calls.append(function)
            if len(calls) > successes + 3 * (function == "fsync"):
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        with monkeypatch.context() as patch, pytest.raises(RunError, match="The disk is full"):
            patch.setattr(owner, function, fills_up)
            in_process.run(folder, settings, devices=devices)
        in_process.resume(folder, devices=devices)
        assert (bits(folder), results(folder)) == (bits(tmp_path / "unbroken"), results(tmp_path / "unbroken"))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "gossip"])
def test_the_files_of_any_moment_in_a_round_resume_to_the_same_bits(tmp_path, monkeypatch, strategy):
    """A copy holds what a kill at that moment would leave."""
    whole, copies, commit = tmp_path / "whole", [], Checkpoint.commit

    def copy_in_round_3(server_round):
        if server_round == 3:
            copies.append(shutil.copytree(whole, tmp_path / str(len(copies))))

    def answer_and_copy(message, answer):
        reply = answer(message)
        copy_in_round_3(message.content["config"].get("server-round"))
        return reply

    def copy_and_commit(checkpoint, folder):
        copy_in_round_3(checkpoint.round)
        commit(checkpoint, folder)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "commit", copy_and_commit)
        in_process.run(whole, STATEFUL | {"strategy": strategy} | faulty(), nodes=4, intercept=answer_and_copy)
    moments = [(Checkpoint.read(copy).round, rounds_recorded(copy)) for copy in copies]
    assert moments == [(2, 2)] * 4 + [(2, 3)]
    for copy in copies:
        in_process.resume(copy)
        assert (bits(copy), results(copy)) == (bits(whole), results(whole))


@pytest.mark.slow
def test_a_run_killed_in_a_checkpoint_resumes_to_the_same_bits(tmp_path):
    folder, marker, settings = tmp_path / "killed", tmp_path / "now", STATEFUL | {"strategy": "gossip"}
    options = as_options(settings | faulty(**{"pause-in-checkpoint": 3}, marker=marker))
    with subprocess.Popen([*FEDFLOWER, "run", "--out", folder, *options]) as process:
        try:
            wait_for(marker.exists)
        finally:
            kill_tree(process)
    assert (Checkpoint.read(folder).round, rounds_recorded(folder), load_run(folder).status) == (2, 3, "running")
    assert fedflower("resume", folder).returncode == 0
    whole = in_process.run(tmp_path / "whole", settings | faulty()).path
    assert (bits(folder), results(folder)) == (bits(whole), results(whole))
