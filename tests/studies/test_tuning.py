"""`[tune]`, with the runs in this process. tests/studies/test_studies.py tunes through Flower."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

from fedflower.base.errors import InputError, RunError
from fedflower.report.digest import DIVERGED
from fedflower.runs.reader import load_run
from fedflower.studies import runner
from fedflower.studies.grid import read_sweep
from fedflower.studies.parts import StudyPart
from fedflower.studies.stored import load_study
from tests.support import in_process

ARMS = [{"name": "Plain"}, {"name": "Prox", "local_rule": "fedprox"}]
TINY = {"num_clients": 3, "partition": "iid", "num_server_rounds": 2, "local_epochs": 2, "eval_samples": 100}


@pytest.fixture
def trained(monkeypatch):
    """The names of the runs that were trained."""
    names = []

    def run_all(requests, *_):
        failures = {}
        for name, request in requests.items():
            names.append(name)
            try:
                in_process.serve(request, in_process.InProcessGrid())
            except RunError as error:
                failures |= {} if DIVERGED in str(error) else {name: str(error)}
        return failures

    monkeypatch.setattr(runner, "run_all", run_all)
    return names


def sweep(tune, arms=ARMS, overrides=None, seeds=(0, 1), **settings):
    return read_sweep({**TINY, **settings, "axes": {"seed": list(seeds), "method": arms}, "tune": tune}, overrides)


def finish(study, folder):
    assert runner.run_part(study, folder, StudyPart(), quiet=True) == ({}, True)
    return load_study(folder)


def test_an_arm_tries_only_what_it_reads_and_has_not_set():
    arms = [
        *ARMS,
        {"name": "Set", "learning_rate": 0.5},
        {"name": "Own", "momentum": 0.5, "tune": {"learning_rate": [1, 2]}},
    ]
    study = sweep({"learning_rate": [0.01, 0.1, 0.3], "fedprox_mu": [0.1, 1]}, arms, seeds=(0, 1000))
    assert {search.name: len(search.candidates) for search in study.searches} == {"Plain": 3, "Prox": 6, "Own": 2}
    assert [(run.learning_rate, run.validation_share) for run in study.runs.values()] == [(0.5, 0)] * 2
    assert {(trial.seed, trial.validation_share) for trial in study.trials.values()} == {(1001, 0.1)}
    assert not sweep({"learning_rate": [0.01, 0.1]}, overrides={"learning-rate": 0.2}).trials


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ({"lr": [0.1]}, "not a config key. Did you mean 'learning-rate'"),
        ({"dirichlet_alpha": [0.1, 1]}, "cannot be tuned.*Make it an axis"),
        ({"learning_rate": 0.1}, "list the values to try"),
        ({"learning_rate": []}, "list the values to try"),
        ({"learning_rate": [0.1, "fast"]}, "learning-rate = 'fast'"),
        ({"batch_size": list(range(1, 1002))}, "2,006 runs, and the limit is 2,000"),
        (["learning-rate"], "must be a table of lists"),
    ],
)
def test_bad_tuning_is_refused(tune, message):
    with pytest.raises(InputError, match=message):
        sweep(tune)


def test_changing_the_test_labels_changes_no_tuned_value(tmp_path, trained):
    digits, found = load_digits(), []
    images, labels = (digits.images[:400] * 15).astype(np.uint8), digits.target[:400]
    # The second labels are wrong and imbalanced, so a choice by the test would take another rate and another metric.
    for index, test_labels in enumerate([labels[300:], np.minimum((labels[300:] + 1) % 10, 5)]):
        file = tmp_path / f"{index}.npz"
        np.savez(file, x_train=images[:300], y_train=labels[:300], x_test=images[300:], y_test=test_labels)
        study = sweep({"learning_rate": [1e-6, 0.1, 1e-3]}, ARMS[:1], seeds=[0], dataset=str(file))
        found.append(finish(study, tmp_path / str(index)))
    right, wrong = found
    assert right.tuning().equals(wrong.tuning())
    assert right.table().learning_rate.tolist() == wrong.table().learning_rate.tolist() == [0.1]
    assert right.table().accuracy_mean[0] > 0.4 > 0.2 > wrong.table().accuracy_mean[0]
    trials = [load_run(tmp_path / "0/tuning/runs" / name) for name in right.tuning().run]
    assert right.tuning().validation_score.tolist() == [run.metrics[-1]["validation_accuracy"] for run in trials]


def test_a_wider_grid_keeps_the_trials_and_leaves_the_earlier_choice_out(tmp_path, trained):
    settings = {"samples_per_client": 60, "baseline": "Plain"}
    first = finish(sweep({"learning_rate": [1e-6, 0.003]}, **settings), tmp_path)
    assert "Plain: the best learning-rate, 0.003, is the highest that was tried. Add a higher one" in first.notes[0]
    del trained[:]
    wider = sweep({"learning_rate": [1e-6, 0.003, 0.1, 100]}, **settings)
    ends = [runner.run_part(wider, tmp_path, StudyPart(number, 2), quiet=True) for number in (1, 2)]
    assert ends == [({}, False), ({}, True)] and len(trained) == 2 * 2 + 4
    second = finish(wider, tmp_path)
    assert len(trained) == 8 and len(list(tmp_path.glob("runs/*"))) == 8
    assert second.table()[["setting", "learning_rate", "seeds"]].values.tolist() == [
        ["Plain", 0.1, 2],
        ["Prox", 0.1, 2],
    ]
    assert not any("was tried" in note for note in second.notes) and "latest tuning" in second.notes[-1]


def test_an_arm_that_chooses_another_arms_value_shares_its_row(tmp_path, trained):
    arms = [{"name": "Usual", "learning_rate": 0.1}, {"name": "Tuned"}]
    study = finish(sweep({"learning_rate": [0, 0.1]}, arms, seeds=[0], samples_per_client=60), tmp_path)
    assert len(trained) == 3 and "Once tuned, Usual and Tuned have the same settings" in study.notes[0]


def test_arms_that_choose_other_values_in_each_task_still_meet_their_baseline(tmp_path, trained):
    arms = [{"name": "Plain"}, {"name": "Dyn", "strategy": "fed_dyn:FedDyn", "strategy_options": {"alpha": 0.1}}]
    tasks = [{"batch_size": size, "tune": {"learning_rate": [0, rate]}} for size, rate in ((10, 0.05), (20, 0.1))]
    content = {**TINY, "samples_per_client": 60, "baseline": "Plain", "axes": {"task": tasks, "method": arms}}
    table = finish(read_sweep(content), tmp_path).table()
    assert table.learning_rate.tolist() == [0.05, 0.05, 0.1, 0.1]
    assert table.against.dropna().tolist() == ["Plain, batch-size 10", "Plain, batch-size 20"]
