"""Code of the user's own: from a file, a script or a notebook, and after an edit."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedflower as api
from fedflower.base.errors import InputError
from fedflower.runs.reader import load_run
from fedflower.strategies import FedAvg
from tests.support import ROOT, in_process
from tests.support.experiments import prepare
from tests.support.quadratic import optimum
from tests.support.real_flower import SMALL, as_options, bits, fedflower, finished, snapshot

SCRIPT = """
import fedflower
from fedflower.strategies import FedAvg

SHARE = 0.5


class Halved(FedAvg):
    def next_model(self, aggregate):
        return aggregate | {"weights": SHARE * aggregate["weights"]}


run = fedflower.run(strategy=Halved, out="run", num_clients=2, num_server_rounds=1, learning_rate=0, report=False)
print("finished", run.traits.label)
"""


def test_a_plain_subclass_gives_the_same_model_and_unstorable_state_is_never_resumed(flower, tmp_path):
    queue = {
        "stock": SMALL | {"fast-path": False},
        "plain": SMALL | {"strategy": "tests.support.subclasses:Plain", "fast-path": False},
        "keeps": SMALL | {"strategy": "tests.support.subclasses:KeepsAFile"},
        "resumed": {"resume": str(tmp_path / "keeps"), "resume-rounds": 6},
    }
    outcomes = flower.run_all(tmp_path, queue)
    assert bits(finished(outcomes["plain"]).path) == bits(finished(outcomes["stock"]).path)
    assert "keeps `numbers`, a count, which no checkpoint can hold" in outcomes["resumed"].error


def test_a_codec_of_ones_own_has_its_bytes_counted(flower, tmp_path):
    settings = SMALL | {"compression": "random_k:RandomK", "compression-options": "0.25", "fraction-train": 1.0}
    run = finished(flower.run_all(tmp_path, {"run": settings})["run"])
    assert run.metrics[-1]["bytes_uploaded"] == 4 * (4 + 4 * (run.info["model_bytes"] // 4 // 4))


def test_a_notebook_is_told_how_to_put_its_class_in_a_file(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", None, raising=False)
    with pytest.raises(InputError, match=r'%%writefile my_method.py.*strategy="my_method:Mine"'):
        api.run(strategy=type("Mine", (FedAvg,), {"__module__": "__main__"}))


@pytest.mark.slow
def test_a_script_passes_its_own_class(tmp_path):
    (tmp_path / "my script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "my script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("finished Halved")) == (0, 1), done.stderr
    first, last = (load_file(tmp_path / "run" / f"{name}.safetensors") for name in ("checkpoint/initial", "model"))
    for name, weights in first.items():
        np.testing.assert_array_equal(last[name], weights / 2)


@pytest.mark.slow
def test_after_an_edit_a_sweep_and_a_resume_say_that_the_code_changed(tmp_path):
    shutil.copy(ROOT / "examples" / "outer_momentum.py", method := tmp_path / "mine.py")
    (tmp_path / "sweep.toml").write_text('[axes]\nstrategy = ["mine:OuterMomentum", "gossip"]\n')
    sweep = ["sweep", "sweep.toml", "--out", "study", *as_options(SMALL)]
    assert "OuterMomentum exp" in fedflower(*sweep, cwd=tmp_path).stdout

    before, run = snapshot(tmp_path / "study"), tmp_path / "study" / "runs" / "mine-outermomentum"
    method.write_text(method.read_text().replace("or 0.3", "or 0.6"))
    for command in (sweep, ["resume", run, "--rounds", 5]):
        done = fedflower(*command, cwd=tmp_path)
        assert (done.returncode, done.stdout) == (2, "")
        assert "mine:OuterMomentum has changed" in done.stderr
        assert "accept-changed-code=true" in done.stderr
    assert snapshot(tmp_path / "study") == before

    done = fedflower("resume", run, "--rounds", 5, "--set", "accept-changed-code=true", cwd=tmp_path)
    assert "The code of mine:OuterMomentum changed after round 4" in done.stdout
    assert len(load_run(run).metrics) == 5


@pytest.mark.slow
def test_users_run_the_contract_on_their_own_class():
    done = fedflower("check", "--set", "aggregator=midhinge:Midhinge", cwd=ROOT / "examples")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("ok  ") == 13


@pytest.mark.slow
def test_the_corrections_reach_the_optimum_of_a_quadratic(tmp_path):
    settings = SMALL | {
        "local-rule": "tests.support.quadratic:Quadratic", "model": "tests.support.plugins:perceptron",
        "precision": "float64", "local-steps": 5, "lr-decay": 1.0, "weight-decay": 0.0, "clip-norm": 0.0,
        "fraction-train": 1.0, "topology": "ring", "num-server-rounds": 70, "eval-every": 0, "checkpoint-every": 70,
    }  # fmt: skip
    queue = {name: settings | {"strategy": name} for name in ("fedavg", "scaffold", "gossip", "gradient-tracking")}
    experiment, errors = prepare(**settings), {}
    best = {"weights": optimum(4, len(experiment.first_model["weights"]))}
    expected = experiment.network.stock_state(experiment.first_model | best, experiment.initial_state)
    for name, outcome in in_process.run_all(tmp_path, queue).items():
        found = load_file(finished(outcome).path / "model.safetensors")
        errors[name] = max(np.abs(found[key] - expected[key].numpy()).max() for key in found)
    assert max(errors["scaffold"], errors["gradient-tracking"]) < 1e-7
    assert min(errors["fedavg"], errors["gossip"]) > 0.02
