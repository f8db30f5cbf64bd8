"""Grouping, statistics and the refusal of runs that cannot be compared."""

import numpy as np
import pytest

from fedflower.base.errors import InputError
from fedflower.report.comparison import compare_runs
from fedflower.report.results import terminal_table
from fedflower.report.spread import hann_smoothed
from fedflower.report.tables import settings_table
from tests.support.made_up_runs import write_run


def test_table_gives_mean_spread_traffic_and_compute(tmp_path):
    runs = [
        write_run(tmp_path / str(seed), [0.1, final], seed=seed, clients_per_round=3)
        for seed, final in enumerate([0.5, 0.6, 0.7])
    ]
    assert terminal_table(compare_runs(runs)).text_rows == [["FedAvg-3", "3", "60.00 ± 10.00", "6 kB", "12 kB", "300"]]


def test_keys_without_effect_do_not_split_a_group(tmp_path):
    runs = [
        write_run(tmp_path / "a", seed=0, clients_per_round=4),
        write_run(tmp_path / "b", seed=1, fraction_train=0.25, workers=3, output_dir="elsewhere", keep_rounds="1"),
        write_run(tmp_path / "c", seed=2, clients_per_round=4, topology="ring", moon_mu=1.0),
    ]
    assert [len(group.runs) for group in compare_runs(runs).groups] == [3]


def test_labels_name_what_varies(tmp_path):
    runs = [
        write_run(tmp_path / "a", clients_per_round=10, local_epochs=20),
        write_run(tmp_path / "b", clients_per_round=10),
        write_run(tmp_path / "c", strategy="gossip", topology="ring"),
    ]
    assert [group.label for group in compare_runs(runs).groups] == [
        "DFedAvg ring, local-epochs 5",
        "FedAvg-10, local-epochs 5",
        "FedAvg-10, local-epochs 20",
    ]


def test_a_model_stands_for_its_own_optimizer_unless_that_varies_too(tmp_path):
    runs = [write_run(tmp_path / "a"), write_run(tmp_path / "b", model="vit-small", learning_rate=1e-5)]
    groups = compare_runs(runs).groups
    assert [group.label for group in groups] == ["FedAvg-10, cnn", "FedAvg-10, vit-small"]
    assert [row[1:] for row in settings_table(groups).text_rows] == [
        ["dataset", "sgd", "0.1"],
        ["model", "adamw", "1e-05"],
    ]
    runs.append(write_run(tmp_path / "c", learning_rate=0.5))
    assert all("learning-rate" in group.label for group in compare_runs(runs).groups)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"seed": 1, "info": {"data": {"fingerprint": "bbbb"}}}, "different data"),
        ({"dataset": "other", "info": {"data": {"fingerprint": "bbbb"}}}, "different data"),
        ({"seed": 1, "info": {"classes": ["cat", "fox"]}}, "different classes"),
        ({"workers": 2}, "same seed, 0"),
        ({"seed": 1, "accuracies": [0.2], "num_server_rounds": 2}, "1 whole lines, but the run finished 2 rounds"),
        ({"seed": 1, "metrics": {"test_loss": "high"}}, "line 1, is damaged: test_loss"),
        ({"seed": 1, "metrics": {"round": 1}}, "line 2, is damaged"),
    ],
)
def test_runs_that_cannot_be_compared(tmp_path, second, message):
    runs = [write_run(tmp_path / "first"), write_run(tmp_path / "second", **second)]
    with pytest.raises(InputError, match=message) as caught:
        compare_runs(runs)
    assert str(tmp_path / "second") in str(caught.value)


def test_a_study_may_sweep_the_data_but_not_drift_in_it(tmp_path):
    first = write_run(tmp_path / "runs/a")
    other = {"data": {"fingerprint": "bbbb"}}
    swept = write_run(tmp_path / "runs/b", dataset="cifar10", info=other)
    drifted = write_run(tmp_path / "runs/c", seed=1, info=other)
    (tmp_path / "study.json").write_text("{}")
    assert len(compare_runs([first, swept]).groups) == 2
    with pytest.raises(InputError, match="different data"):
        compare_runs([first, drifted])


def test_unfinished_runs_are_listed_and_left_out(tmp_path):
    done = write_run(tmp_path / "done", [0.2, 0.5])
    failure = {"status": "failed", "error": "Disk full"}
    broken = write_run(tmp_path / "broken", [0.9], seed=1, num_server_rounds=2, info=failure)
    comparison = compare_runs([done, broken])
    assert terminal_table(comparison).text_rows[0][1:3] == ["1", "50.00"]
    assert comparison.notes == ["Run broken failed after 1 of 2 rounds: Disk full. It is left out of the means."]
    with pytest.raises(InputError, match="No run has finished"):
        compare_runs([broken, write_run(tmp_path / "live", seed=2, info={"status": "running"})])


def test_twins_give_way_to_their_originals(tmp_path):
    original, twin = write_run(tmp_path / "original"), write_run(tmp_path / "twin", substitution=1)
    comparison = compare_runs([original, twin])
    assert [run.path for group in comparison.groups for run in group.runs] == [original.path]
    assert comparison.notes[0].startswith("Twin runs")
    assert compare_runs([twin]).groups[0].runs[0].path == twin.path


@pytest.mark.parametrize("window", [2, 3, 7, 30, 1000])
def test_smoothing_is_a_hann_weighted_mean_over_rounds(window):
    rounds = np.array([1, 2, 3, 5, 8, 9, 10, 20, 21, 40])
    values = np.random.default_rng(0).random(len(rounds))
    distances = np.abs(rounds[:, None] - rounds)
    weights = np.where(2 * distances <= window, 1 + np.cos(2 * np.pi * distances / (window + 1)), 0)
    np.testing.assert_allclose(hann_smoothed(rounds, values, window), weights @ values / weights.sum(axis=1))


def test_smoothing_spreads_a_spike_as_numpy_does():
    smoothed = hann_smoothed(np.arange(1, 12), np.eye(11)[5], 5)
    np.testing.assert_allclose(smoothed[2:9], np.hanning(7) / 3, atol=1e-12)
