"""Validation, the best model, the baselines, the clock and the trackers, through real Flower."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from sklearn import metrics

import fedflower as api
from fedflower.analysis import evaluate
from fedflower.clock.links import LinkTable
from fedflower.experiment.forecast import Forecast
from fedflower.experiment.inputs import Inputs
from fedflower.report.timing import retimed
from tests.support.experiments import prepare
from tests.support.real_flower import SMALL, bits, finished, results
from tests.support.stored_runs import as_inputs

BASE = SMALL | {"fraction-train": 1.0, "normalization": "half", "batch-size": 10}
# So few validation images soon stop gaining.
CHOOSING = BASE | {"validation-share": 0.2, "patience": 3, "num-server-rounds": 60, "schedule-rounds": 60}
SKEWED = BASE | {"dirichlet-alpha": 0.1, "samples-per-client": 100, "local-epochs": 5, "num-server-rounds": 2}
TIMED = {
    "sampled": {"fraction-train": 0.5, "local-epochs": 2},
    "ring": {"strategy": "gossip", "topology": "ring", "local-steps": 4},
    "compressed": {"strategy": "gossip", "topology": "ring", "compression": "int8"},
    "sparse": {"compression": "top-k"},
    "scaffold": {"strategy": "scaffold"},
}
HEADER = "client,upload-mbps,download-mbps,latency-ms,images-per-second\n"


@pytest.fixture(scope="module")
def runs(flower, tmp_path_factory):
    folder = tmp_path_factory.mktemp("choosing")
    (links := folder / "links.csv").write_text(HEADER + "default,1,4,50,100\n")
    queue = {name: BASE | {"links": str(links), "num-server-rounds": 3} | each for name, each in TIMED.items()}
    queue |= {name: SKEWED | {"strategy": name, "keep-rounds": "2"} for name in ("alone", "pooled")}
    queue |= {"unlinked": queue["sampled"] | {"links": ""}, "chosen": CHOOSING}
    return {name: finished(outcome) for name, outcome in flower.run_all(folder, queue).items()}


def test_the_best_model_is_the_one_that_validation_prefers(runs):
    run = runs["chosen"]
    curve = run.curve(f"validation_{run.metrics[-1]['selected_by']}")
    best = max(curve, key=curve.get)
    assert (run.best_round, len(run.metrics), run.status) == (best, best + 3, "finished")
    inputs = Inputs.load(run.config)
    images, labels = as_inputs(inputs.dataset.train, np.concatenate(inputs.validation))
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(api.load_model(run, best=True)(images), labels)
    assert float(loss) == pytest.approx(run.curve("validation_loss")[best], abs=1e-4)
    assert run.metrics[0]["images_trained"] == sum(
        np.isin(r, np.concatenate(inputs.validation), invert=True).sum() for r in inputs.rows
    )
    scored = evaluate(run, best=True)
    assert scored.loss == pytest.approx(run.curve("test_loss")[best], abs=1e-4)
    assert run.curve("macro_f1")[best] == pytest.approx(
        metrics.f1_score(scored.labels, scored.predicted, average="macro")
    )


def test_a_resume_between_the_best_round_and_the_end_changes_nothing(flower, runs, tmp_path):
    whole, folder = runs["chosen"], tmp_path / "halves"
    first = CHOOSING | {"num-server-rounds": whole.best_round + 1}
    finished(flower.run_all(tmp_path, {"halves": first})["halves"])
    (folder / "best.safetensors").write_bytes(b"of a round after the checkpoint")
    finished(flower.run_all(tmp_path, {"rest": {"resume": str(folder), "resume-rounds": 60}})["rest"])
    assert (results(folder), bits(folder)) == (results(whole.path), bits(whole.path))
    np.testing.assert_equal(*(load_file(path / "best.safetensors") for path in (folder, whole.path)))
    assert json.loads((folder / "scores.json").read_text()) == json.loads((whole.path / "scores.json").read_text())


def test_alone_scores_the_mean_of_the_clients_own_models(runs):
    run, accuracies = runs["alone"], []
    test = Inputs.load(run.config).dataset.test
    images, labels = as_inputs(test, range(len(test)))
    for client in range(4):
        model = api.load_model(run)
        own = load_file(run.path / "kept" / "round-2" / f"client-{client}.safetensors")
        model.load_state_dict({name: torch.tensor(array) for name, array in own.items()})
        accuracies.append(float((model(images).argmax(1) == labels).float().mean()))
    assert len(set(accuracies)) > 1
    assert run.accuracy()["final"] == pytest.approx(np.mean(accuracies), abs=1e-3)


def test_pooling_trains_on_the_same_images_and_beats_training_alone(runs):
    alone, pooled = runs["alone"], runs["pooled"]
    assert alone.partition == pooled.partition
    assert pooled.metrics[0]["images_trained"] == alone.metrics[0]["images_trained"] == 4 * 100 * 5
    assert pooled.accuracy()["final"] > alone.accuracy()["final"] + 0.2
    assert alone.metrics[0]["bytes_total"] == pooled.metrics[0]["bytes_total"] == 0


def test_a_rounds_time_follows_from_its_bytes_and_images(runs):
    line = runs["sampled"].metrics[0]
    size = line["bytes_uploaded"] / 2
    assert line["simulated_seconds"] == pytest.approx(0.05 + size / 500_000 + 60 / 100 + 0.05 + size / 125_000)
    assert bits(runs["sampled"].path) == bits(runs["unlinked"].path)
    later = retimed(runs["unlinked"], LinkTable.read(runs["sampled"].config.links))
    assert later.curve("simulated_seconds") == runs["sampled"].curve("simulated_seconds")


@pytest.mark.parametrize("name", TIMED)
def test_the_plan_foresees_the_time_of_each_round(runs, name):
    foreseen = Forecast(prepare(**runs[name].config.changes())).timed_rounds()
    measured = [line["simulated_seconds"] for line in runs[name].metrics]
    assert [fields["simulated_seconds"] for fields in foreseen] == pytest.approx(measured, 0.01)
