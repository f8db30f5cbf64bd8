"""The commands, and plain `flwr run`, as users type them."""

import json
import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import typer

import fedflower as api
from fedflower.cli import app
from fedflower.config import Config
from fedflower.config.files import load_config
from fedflower.runs.reader import load_run
from tests.support import ROOT
from tests.support.real_flower import (
    FEDFLOWER,
    SMALL,
    alive,
    as_options,
    bits,
    family,
    fedflower,
    rounds_recorded,
    wait_for,
)
from tests.support.superlink import local_superlink


@pytest.fixture(scope="module")
def main_job(tmp_path_factory):
    done = fedflower("run", cwd=tmp_path_factory.mktemp("main job é"))
    assert done.returncode == 0, done.stderr
    return done, load_run(re.search(r"Run folder: (.+)", done.stdout)[1])


def test_the_main_job_learns_and_leaves_a_whole_run_folder(main_job):
    done, run = main_job
    assert run.accuracy()["final"] >= 0.85
    assert f"Test accuracy {run.accuracy()['final']:.1%}" in done.stdout
    assert not re.search("INFO|WARNING|Warning|Traceback", done.stdout + done.stderr)
    assert "Starting Flower Simulation" in (run.path / "flower.log").read_text()
    assert (run.info["format_version"], run.status, run.info["classes"]) == (1, "finished", list("0123456789"))
    assert load_config(run.path / "config.toml") == Config()
    assert [len(rows) for rows in run.partition] == [14] * 100
    assert [(line["round"], len(line["clients"])) for line in run.metrics] == [(n, 10) for n in range(1, 31)]
    assert (run.path / "report.html").exists()


@pytest.mark.slow
def test_evaluate_agrees_with_the_run(main_job):
    _, run = main_job
    assert json.loads(fedflower("evaluate", run.path, "--json").stdout)["accuracy"] == run.accuracy()["final"]


@pytest.mark.slow
def test_gossip_on_exp_learns_through_the_python_api(tmp_path):
    run = api.run("digits-gossip", num_server_rounds=18, out=tmp_path / "run", quiet=True, report=False)
    assert run.accuracy()["final"] >= 0.85
    assert all(line["consensus_distance"] > 0 and len(line["clients"]) == 100 for line in run.metrics)
    assert api.load_model(run)(torch.zeros(2, 3, 8, 8)).shape == (2, 10)


@pytest.fixture(scope="module")
def flwr_run(tmp_path_factory):
    # A copy, since Flower is particular about the name of an app's folder.
    checkout = tmp_path_factory.mktemp("clone") / "fedflower"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    with local_superlink() as environment:

        def run(*arguments, app=checkout):
            command = ["flwr", "run", app, "--stream", *arguments]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
            return done.stdout + done.stderr

        yield run


@pytest.mark.slow
def test_plain_flwr_run_does_the_same_job_and_resumes(flwr_run, main_job, tmp_path):
    log = flwr_run("-c", f"output-dir='{tmp_path}' num-server-rounds=20 report=false")
    assert f"Run folder: {tmp_path}" in log
    flwr_run("-c", f"resume='{tmp_path}' resume-rounds=30", "--federation-config", "num-supernodes=100")
    assert bits(tmp_path) == bits(main_job[1].path)


@pytest.mark.slow
def test_plain_flwr_run_logs_the_same_refusal(flwr_run):
    log = flwr_run("-c", "batch-size='ten'")
    assert "Error: batch-size = 'ten': it must be of type integer." in log
    assert "Traceback" not in log


@pytest.mark.slow
def test_our_gossip_runs_in_another_app(flwr_run):
    log = flwr_run("--federation-config", "num-supernodes=8", app=ROOT / "examples" / "own-app")
    assert "mean 3.500, spread 0.000" in log


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, "stopped"), (signal.SIGKILL, "running")])
@pytest.mark.slow
def test_an_interrupted_run_leaves_no_process(tmp_path, how, status):
    command = [*FEDFLOWER, "run", "--out", tmp_path, *as_options(SMALL | {"num-server-rounds": 100_000})]
    # A shell that runs the tests in the background would have us inherit an ignored SIGINT.
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as process:
        try:
            wait_for(lambda: rounds_recorded(tmp_path) >= 2)
            busy, started = fedflower("resume", tmp_path), family(process)
        finally:
            process.send_signal(how)
        errors = process.communicate()[1]
    assert "in use by a live run" in busy.stderr
    assert len(started) > 8
    wait_for(lambda: not alive(started), 30)
    assert process.returncode != 0
    assert load_run(tmp_path).status == status
    assert "Traceback" not in errors
    assert how == signal.SIGKILL or f"fedflower resume {tmp_path}" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "stratgy=gossip"], "Did you mean 'strategy'?"),
        (["cifar10-gosip"], "Did you mean 'cifar10-gossip'?"),
        (["--set", "dataset=./nowhere"], "nowhere"),
        (["--set", "num-clients=5000"], "num-clients"),
        (["--set", "strategy=gossip", "--set", "topology=split.csv", "--set", "num-clients=4"], "split.csv"),
        (["--set", "dataset=devices"], "--superlink"),
        (["--out", "."], "is not empty"),
        pytest.param(["--set", "workers=4000"], "would fit", marks=pytest.mark.slow),
        pytest.param(
            ["--set", "device=cuda"], "finds no GPU", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="GPU")
        ),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, arguments, message):
    (tmp_path / "split.csv").write_text("0,1\n2,3\n")
    done = fedflower("run", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["split.csv"]


def test_help_imports_nothing_heavy():
    code = "import sys, fedflower.cli; print(*{'numpy', 'torch', 'flwr', 'pydantic', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_every_command_has_an_example():
    commands = typer.main.get_command(app).commands
    for name, command in (commands | commands["fleet"].commands).items():
        assert re.search(rf"Examples?:.*fedflower (fleet )?{name}", command.help, re.DOTALL), name


def test_help_explains_arguments():
    assert re.search(r"DIR +A run folder", fedflower("predict", "--help").stdout)
