"""Fresh runs give what the released code gives, for each of its strategies and rules."""

import json
import shutil
import subprocess

import pytest

from fedflower.runs.reader import load_run
from tests.support import ROOT
from tests.support.real_flower import bits, environment, fedflower, finished, results

RELEASE = "7da43d7"
RULES = ["plain", "fedprox", "moon", "fedala", "sam", "ditto", "fedbn", "fedbabu"]
STRATEGIES = ["fedavg", "gossip", "cyclic", "pfedla"]
CASES = [
    *({"strategy": strategy, "local-rule": rule, "model": "probe:probe"} for strategy in STRATEGIES for rule in RULES),
    {"strategy": "gossip", "topology": "one-peer-exp", "dropout-rate": 0.3, "augment": "crop-flip"},
    {"weighting": "examples", "optimizer": "adamw", "keep-optimizer": True, "lr-schedule": "cosine"},
    {"model": "resnet18-gn", "input-size": 32, "num-server-rounds": 1, "eval-samples": 8, "fraction-train": 0.25},
]
SWEEP = """
num-clients = 4
fraction-train = 0.75
samples-per-client = 25
num-server-rounds = 3
local-epochs = 1
fedala-max-epochs = 2
fedbabu-epochs = 1
personalised-samples = 20
eval-every = 0
quorum = 0.0
device = "cpu"
[axes]
case = [%s]
"""


@pytest.mark.slow
def test_fresh_runs_give_the_releases_weights_and_metrics(flower, tmp_path):
    folders = ["fedflower", "strategies", "topologies", "configs", "pyproject.toml"]
    archive = subprocess.run(["git", "archive", RELEASE, *folders], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy's history lacks the release, {RELEASE}")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    shutil.copy(ROOT / "fedflower" / "models" / "probe.py", tmp_path)
    tables = ("{" + ", ".join(f"{key} = {json.dumps(value)}" for key, value in case.items()) + "}" for case in CASES)
    (tmp_path / "sweep.toml").write_text(SWEEP % ", ".join(tables))
    done = fedflower("sweep", "sweep.toml", "--out", "old", cwd=tmp_path, env=environment(PYTHONPATH=tmp_path))
    assert done.returncode == 0, done.stderr

    old = {folder.name: load_run(folder) for folder in (tmp_path / "old" / "runs").iterdir()}
    assert len(old) == len(CASES)
    assert not any("traits" in run.info for run in old.values())  # so the release wrote them
    queue = {
        name: run.config.changes()
        | {"model": run.config.model.replace("probe:", "fedflower.models.probe:"), "report": False}
        for name, run in old.items()
    }
    for name, outcome in flower.run_all(tmp_path / "new", queue).items():
        assert bits(finished(outcome).path) == bits(old[name].path), name
        for before, now in zip(results(old[name].path), results(outcome.folder), strict=True):
            assert before == {key: now[key] for key in before}, name
