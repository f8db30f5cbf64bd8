"""Cohorts through real Flower."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support import in_process
from tests.support.images import write_images
from tests.support.real_flower import SMALL, bits, finished, results

# Unequal clients, of whom some miss a round, so that the company changes.
UNEQUAL = SMALL | {"num-clients": 7, "partition": "natural", "samples-per-client": 0, "dropout-rate": 0.15}
UNEQUAL |= {"num-server-rounds": 3, "eval-every": 0, "device": "cpu"}
CASES = {
    "gossip": UNEQUAL | {"strategy": "gossip", "local-rule": "sam", "momentum": 0.5, "keep-optimizer": True},
    "scaffold": UNEQUAL | {"strategy": "scaffold", "fraction-train": 0.8, "local-rule": "fedprox"},
}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    counts = {f"site-{site}/{label}": size for site, size in enumerate((4, 15, 2, 9, 20, 6, 11)) for label in "ab"}
    return {"dataset": write_images(tmp_path_factory.mktemp("sites") / "images", counts, 8)}


@pytest.fixture(scope="module")
def outcomes(flower, sites, tmp_path_factory):
    folder, queue = tmp_path_factory.mktemp("cohorts"), {}
    for name, settings in CASES.items():
        queue |= {f"{name}-{size}": settings | sites | {"precision": "float64", "cohort-size": size} for size in (0, 3)}
    queue["moon"] = SMALL | {"num-server-rounds": 1, "local-rule": "moon", "cohort-size": 3}
    return flower.run_all(folder, queue)


@pytest.mark.parametrize("name", CASES)
def test_a_run_in_cohorts_ends_where_one_of_single_clients_does(outcomes, name):
    single, cohorts = (finished(outcomes[f"{name}-{size}"]) for size in (0, 3))
    assert (single.info["cohort_size"], cohorts.info["cohort_size"]) == (1, 3)
    assert len(set(map(len, single.partition))) > 3
    assert bits(single.path) != bits(cohorts.path)  # the rounding shows that other kernels ran
    torch.testing.assert_close(
        *(load_file(run.path / "model.safetensors") for run in (single, cohorts)), atol=1e-10, rtol=0
    )
    assert cohorts.curve("train_loss") == pytest.approx(single.curve("train_loss"), abs=1e-10)
    assert cohorts.curve("images_trained") == single.curve("images_trained")


def test_the_log_says_why_clients_go_one_at_a_time(flower, outcomes):
    assert finished(outcomes["moon"]).info["cohort_size"] == 1
    assert "Clients train one at a time: local-rule = moon has no step for a cohort." in flower.log.read_text()


@pytest.mark.slow
def test_neither_hosting_nor_a_resume_changes_a_cohorts_bits(flower, sites, tmp_path, capsys):
    settings = CASES["gossip"] | sites | {"cohort-size": 3}
    queue = {"whole": settings, "chosen": settings | {"cohort-size": 0, "num-server-rounds": 2}}
    queue["resumed"] = settings | {"num-server-rounds": 2}
    whole = finished(flower.run_all(tmp_path, queue)["whole"])
    # As if a GPU's worker had chosen 3, and the run went on without a GPU.
    file = tmp_path / "chosen" / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"cohort_size": 3}))
    queue = {name: {"resume": str(tmp_path / name), "resume-rounds": 3} for name in ("resumed", "chosen")}
    outcomes = in_process.run_all(tmp_path, queue | {"again": settings}, nodes=7, workers=1)
    assert bits(finished(outcomes["again"]).path) == bits(finished(outcomes["resumed"]).path) == bits(whole.path)
    assert results(tmp_path / "again") == results(whole.path)
    assert finished(outcomes["chosen"]).info["cohort_size"] == 3
    assert "cohorts of 3: the run began so" in capsys.readouterr().out
