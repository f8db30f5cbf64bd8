"""A run's last lines."""

import pytest

from fedflower.server.summaries import conclude
from tests.support.made_up_runs import write_run


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [
        ([0.5], ["Finished 1 round in 3 s.", "Test accuracy 50.0%."]),
        (
            [0.2, 0.9, 0.4],
            ["Finished 3 rounds in 3 s.", "Test accuracy 40.0% (best 90.0%, last 3 evaluations 50.0%)."],
        ),
        ([0.9, *[None] * 10, 0.4], ["Finished 12 rounds in 3 s.", "Test accuracy 40.0% (best 90.0%)."]),
        (
            [0.9, 0.8, *[0.6, 0.4] * 5],
            ["Finished 12 rounds in 3 s.", "Test accuracy 40.0% (best 90.0%, last ten rounds 50.0%)."],
        ),
    ],
)
def test_a_mean_says_how_many_evaluations_it_rests_on(tmp_path, accuracies, expected):
    assert conclude(write_run(tmp_path / "run", accuracies, report=False), 3)[:2] == expected


def test_the_time_of_a_resumed_run_covers_all_its_rounds(tmp_path):
    run = write_run(tmp_path / "run", [0.5] * 12, metrics={"seconds": 60.0}, report=False)
    assert conclude(run, 120, resumed_after=10)[0] == "Finished 12 rounds in 12 min."
