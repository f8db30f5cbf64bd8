"""The life of a device's trainer. A stand-in answers in it, so that these tests need not wait for PyTorch."""

import json
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from fedflower.client import warm
from fedflower.client.warm import TrainerError, WarmTrainer
from tests.support.real_flower import alive, wait_for

STAND_IN = """
import os, signal, sys
sys.path[:] = sys.argv[2:]
from fedflower.client import warm_trainer

def answer(kind, content, node_config, stays_warm):
    act = content["config"]["act"]
    if act == "raise":
        raise ValueError("flat battery")
    if act:
        os.kill(os.getpid(), getattr(signal, act))
    content["config"]["pid"] = os.getpid()
    return content

warm_trainer.answer = answer
warm_trainer.main()
"""


@pytest.fixture(autouse=True)
def supervisor(monkeypatch):
    """Stands for the SuperNode. Every trainer of a test ends with it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as short, subprocess.Popen(["sleep", "600"]) as process:
        monkeypatch.setattr(tempfile, "tempdir", short)
        monkeypatch.setattr(warm, "_START", STAND_IN)
        monkeypatch.setattr(os, "getppid", lambda: process.pid)
        yield process
        process.kill()


def trainer(run=1, **node_config):
    """A new one for each message, as in Flower's short-lived ClientApp."""
    return WarmTrainer(run, 7, node_config, os.getppid())


def ask(handle, act="", timeout=60, **records):
    job = json.dumps({"settings": {"client-timeout": timeout}})
    return handle.answer("train", RecordDict({"config": ConfigRecord({"job": job, "act": act}), **records}))


def process_of(handle):
    return psutil.Process(ask(handle)["config"]["pid"])


def wait_until_gone(process):
    wait_for(lambda: not alive([process]), 30)


def test_one_trainer_serves_a_whole_run_and_ends_with_it():
    first, weights = process_of(trainer()), np.random.default_rng(0).random(3_000_000)
    reply = ask(trainer(), arrays=ArrayRecord([weights]))
    assert reply["config"]["pid"] == first.pid
    assert np.array_equal(reply["arrays"].to_numpy_ndarrays()[0], weights)

    second = process_of(trainer(run=2))
    wait_until_gone(first)
    trainer(run=1).dismiss()
    assert process_of(trainer(run=2)) == second
    trainer(run=2).dismiss()
    wait_until_gone(second)
    assert not any(warm.private_folder().iterdir())


def test_it_ends_after_idling():
    wait_until_gone(process_of(trainer(**{"keep-warm-seconds": 0.2})))
    assert not any(warm.private_folder().iterdir())


def test_only_its_user_reaches_it_and_it_ends_with_its_supernode(supervisor):
    process = process_of(trainer())
    (address,) = {Path(socket.laddr) for socket in process.net_connections("all") if socket.laddr}
    assert (stat.S_IMODE(address.parent.stat().st_mode), address.parent.stat().st_uid) == (0o700, os.getuid())
    supervisor.kill()  # and nobody reaps it, as in a container without an init
    wait_until_gone(process)


def test_each_way_of_failing_is_named_and_costs_one_message(monkeypatch):
    monkeypatch.setattr(warm, "GRACE_SECONDS", 0)
    monkeypatch.setattr(warm, "_SPARE_SECONDS", 0.1)
    with pytest.raises(TrainerError, match="ValueError: flat battery"):
        ask(trainer(), "raise")
    with pytest.raises(TrainerError, match="crashed"):
        ask(trainer(), "SIGKILL")
    frozen = process_of(trainer())
    with pytest.raises(TrainerError, match=r"exceeded client-timeout = 0\.2 s"):
        ask(trainer(), "SIGSTOP", timeout=0.2)
    wait_until_gone(frozen)


@pytest.mark.parametrize("is_link", [False, True])
def test_a_folder_that_others_could_enter_is_not_used(tmp_path, is_link):
    folder = warm.private_folder()
    if is_link:
        folder.rmdir()
        folder.symlink_to(tmp_path)
    else:
        folder.chmod(0o750)
    with pytest.raises(PermissionError, match="not a folder of this user alone"):
        trainer()


def test_the_client_app_imports_nothing_that_flower_has_not():
    code = """
import sys, flwr.clientapp, flwr.supernode.runtime.run_clientapp
before = {name.partition(".")[0] for name in sys.modules}
import fedflower.client_app
print(*{name.partition(".")[0] for name in sys.modules} - before - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["fedflower"]
