"""Epsilon, with Opacus as the second accountant, and the books that a device keeps."""

import pytest

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.privacy.accounting import Turn, calibrated, epsilon
from fedflower.privacy.device_budget import DeviceBudget
from tests.support.opacus_oracle import opacus_epsilon


@pytest.mark.parametrize(
    ("rate", "steps", "turns", "budget"), [(0.01, 100, 20, 1), (0.25, 4, 30, 3), (1, 1, 5, 8), (0.1, 1, 1000, 8)]
)
def test_the_calibrated_noise_spends_the_budget_and_no_more(rate, steps, turns, budget):
    turn = calibrated(Turn(0, rate, steps), turns, budget, 1e-5)
    assert 0.99 * budget < epsilon({turn: turns}, 1e-5) <= budget
    assert opacus_epsilon([(turn.noise_multiplier, rate, steps * turns)]) == pytest.approx(budget, 0.02)


def test_unlike_turns_add_up():
    found = epsilon({Turn(1.5, 0.1, 10): 3, Turn(4, 1, 1): 2}, 1e-7)
    assert found == pytest.approx(opacus_epsilon([(1.5, 0.1, 30), (4, 1, 2)], 1e-7), 0.02)


def test_a_devices_budget_holds_over_all_runs_whatever_they_allow(tmp_path):
    config, turn = Config.parse({"dp-level": "image", "dp-epsilon": 100}), Turn(2.0, 0.1, 10)
    affordable = max(count for count in range(1, 20) if opacus_epsilon([(2.0, 0.1, 10 * count)]) <= 2)
    for run in range(affordable):
        assert DeviceBudget.of({"dp-epsilon": 2}, tmp_path).pay(config, f"run-{run}", turn) == 1
    budget = DeviceBudget.of({"dp-epsilon": 2}, tmp_path)
    with pytest.raises(InputError, match="its own dp-epsilon = 2 for all runs"):
        budget.pay(config, "another", turn)
    for level in ("none", "client"):
        with pytest.raises(InputError, match="only with dp-level = image"):
            budget.check_run(Config.parse({"dp-level": level}))
    budget.file.write_text("{")
    with pytest.raises(InputError, match="damaged"):
        budget.pay(config, "another", turn)


def test_a_device_holds_the_server_to_the_runs_budget(tmp_path):
    with pytest.raises(InputError, match="the run's dp-epsilon = 1"):
        DeviceBudget.of({}, tmp_path).pay(Config.parse({"dp-level": "image", "dp-epsilon": 1}), "a", Turn(0.5, 1, 1))
