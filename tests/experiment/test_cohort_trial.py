"""The trial that a GPU's worker makes. It runs on the CPU here, with a clock that the test sets."""

import pytest
import torch

from fedflower.experiment import cohort_trial
from fedflower.experiment.cohort_trial import choose_cohort
from fedflower.experiment.cohorts import bytes_per_client
from fedflower.experiment.worker import Worker
from fedflower.training.cohort_optimizer import CohortOptimizer
from tests.support.experiments import prepare

PLENTY = 1e12


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setattr(cohort_trial, "seconds_per_step", lambda worker, size: 1 / min(size, 4))
    experiment = prepare(device="cpu")
    return Worker(experiment.config, experiment.network, experiment.inputs.dataset, (0.3,) * 3, (0.4,) * 3)


def test_a_round_is_cut_into_cohorts_of_one_size_that_fit_in_half_the_memory(worker):
    each = bytes_per_client(worker.network, worker.config.batch_size)
    assert choose_cohort(worker, 100, PLENTY).size == 50
    assert choose_cohort(worker, 20, 2 * 8.5 * each).size == 7
    assert choose_cohort(worker, 20, 2 * 1.5 * each).reason == "the memory holds no more"
    assert choose_cohort(worker, 1, PLENTY).size == 1


def test_a_cohort_that_is_no_faster_is_not_used(worker, monkeypatch):
    monkeypatch.setattr(cohort_trial, "seconds_per_step", lambda worker, size: 1.0 if size == 1 else 2.0)
    choice = choose_cohort(worker, 4, PLENTY)
    assert (choice.size, choice.reason) == (1, "in a trial, 4 together were only 0.50 times as fast")


def test_a_cohort_that_takes_wrong_steps_is_not_used(worker, monkeypatch):
    step = CohortOptimizer.step
    monkeypatch.setattr(CohortOptimizer, "step", lambda self, gradients, rates: step(self, gradients, rates * 1.3))
    choice = choose_cohort(worker, 4, PLENTY)
    assert choice.size == 1
    assert "differed from single clients" in choice.reason


def test_a_cohort_shrinks_until_the_device_has_room(worker, monkeypatch):
    step = CohortOptimizer.step

    def with_room_for_five(self, gradients, rates):
        if len(gradients) > 5:
            raise torch.OutOfMemoryError
        step(self, gradients, rates)

    monkeypatch.setattr(CohortOptimizer, "step", with_room_for_five)
    assert choose_cohort(worker, 16, PLENTY).size == 4
