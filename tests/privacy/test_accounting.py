"""Epsilon, with Opacus as the second accountant, and the books that a device keeps."""

import json

import numpy as np
import pytest
from scipy import stats

from fedflower.base.errors import InputError
from fedflower.client.device_budget import DeviceBudget
from fedflower.config import Config
from fedflower.privacy.accounting import Release, calibrated, epsilon
from fedflower.privacy.counts import noised_count
from fedflower.privacy.ledger import Account
from fedflower.privacy.statement import statement
from fedflower.privacy.wording import rounded_up
from tests.support.opacus_oracle import opacus_epsilon


@pytest.mark.parametrize(
    ("rate", "steps", "turns", "budget"), [(0.01, 100, 20, 1), (0.25, 4, 30, 3), (1, 1, 5, 8), (0.1, 1, 1000, 8)]
)
def test_the_calibrated_noise_spends_the_budget_and_no_more(rate, steps, turns, budget):
    turn = calibrated(Release(0, rate, steps), turns, budget, 1e-5)
    assert 0.99 * budget < epsilon({turn: turns}, 1e-5) <= budget
    assert opacus_epsilon([(turn.noise_multiplier, rate, steps * turns)]) == pytest.approx(budget, 0.02)


def test_unlike_turns_add_up():
    found = epsilon({Release(1.5, 0.1, 10): 3, Release(4, 1, 1): 2}, 1e-7)
    assert found == pytest.approx(opacus_epsilon([(1.5, 0.1, 30), (4, 1, 2)], 1e-7), 0.02)


def test_a_devices_budget_holds_over_all_runs_whatever_they_allow(tmp_path):
    config, turn = Config.parse({"dp-level": "image", "dp-epsilon": 100}), Release(2.0, 0.1, 10)
    affordable = max(count for count in range(1, 20) if opacus_epsilon([(2.0, 0.1, 10 * count)]) <= 2)
    for run in range(affordable):
        assert DeviceBudget.of({"dp-epsilon": 2}, tmp_path).pay(config, f"run-{run}", 0, turn) == 1
    budget = DeviceBudget.of({"dp-epsilon": 2}, tmp_path)
    with pytest.raises(InputError, match="its own dp-epsilon = 2 for all runs"):
        budget.pay(config, "another", 0, turn)
    for level in ("none", "client"):
        with pytest.raises(InputError, match="only with dp-level = image"):
            budget.check_run(Config.parse({"dp-level": level}))
    budget.file.write_text("{")
    with pytest.raises(InputError, match="damaged"):
        budget.pay(config, "another", 0, turn)


def test_a_device_holds_the_server_to_the_runs_budget(tmp_path):
    with pytest.raises(InputError, match="the run's dp-epsilon = 1"):
        DeviceBudget.of({}, tmp_path).pay(
            Config.parse({"dp-level": "image", "dp-epsilon": 1}), "a", 0, Release(0.5, 1, 1)
        )


def test_a_device_draws_a_runs_count_once_and_pays_for_it(tmp_path):
    config, turn = Config.parse({"dp-level": "image", "dp-epsilon": 100}), Release(2.0, 0.1, 10)
    (tmp_path / "privacy-spent.json").write_text(json.dumps({"earlier": [[turn, 1]]}))  # as a release before wrote it
    left = 0.025 + opacus_epsilon([(2.0, 0.1, 10)])
    told = {DeviceBudget.of({"dp-epsilon": left}, tmp_path).count("a", 0, 5000, 0.01) for _ in range(20)}
    budget = DeviceBudget.of({"dp-epsilon": left}, tmp_path)
    assert len(told) == 1
    assert [bool(budget.count(run, 0, 5000, 0.01)) for run in "bca"] == [True, False, True]
    assert DeviceBudget.of({}, tmp_path).pay(config, "earlier", 0, turn) == 2


def test_the_counts_noise_is_discrete_laplace():
    draws = np.array([noised_count(1000, 0.5) for _ in range(20_000)]) - 1000
    for noise in range(-6, 7):
        chance = stats.dlaplace.pmf(noise, 0.5)
        assert np.mean(draws == noise) == pytest.approx(chance, abs=6 * np.sqrt(chance / len(draws)))
    assert min(noised_count(0, 0.05) for _ in range(100)) == 20


def test_the_copies_of_an_image_add_up():
    config = Config.parse({"dp-level": "image", "dp-epsilon": 3})
    accounts = {
        0: Account(Release(3.0, 0.1, 10), 4),
        1: Account(Release(4.0, 0.2, 5), 3),
        2: Account(Release(8.0, 1.0, 1), 2),
    }

    def stated(*rows):
        return statement(config, accounts, 0, dict(enumerate(map(np.array, rows))))["epsilon"]

    assert stated([0, 1], [1, 2], [3]) == pytest.approx(opacus_epsilon([(3, 0.1, 40), (4, 0.2, 15)]), 0.02)
    # Without sampling, three copies at one client are exactly a Gaussian mechanism of three times the sensitivity.
    assert stated([0], [1], [2, 2, 2]) == pytest.approx(opacus_epsilon([(8 / 3, 1, 2)]), 0.02)
    assert stated([0, 0], [1], [2]) == pytest.approx(opacus_epsilon([(1.5, 0.19, 40)]), 0.02)


def test_no_rounding_states_less_than_was_spent():
    assert list(map(rounded_up, (1.0301, 2.9991, 3.0, 0.15, 0.0, 999.5))) == ["1.04", "3", "3", "0.15", "0", "1000"]
