"""Sums over tables of models, against dense products in float64."""

import numpy as np
import pytest
import torch

from fedflower.client import resident_mixing
from fedflower.client.resident_mixing import mix, sum_and_spread


@pytest.fixture
def models(monkeypatch):
    """Nine of them, which take several blocks and a short one."""
    monkeypatch.setattr(resident_mixing, "_CPU_BLOCK", 1)
    return np.random.default_rng(0).normal(size=(9, 200))


@pytest.mark.parametrize("seed", range(5))
def test_rows_mix_models_from_several_tables(models, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.choice([0, 0, 0.25, 0.25, 0.1], (4, 9)) + np.eye(4, 9)
    matrix[3] = matrix[2]
    tables = {home: torch.from_numpy(models[home]) for home in (range(6, 9), range(4), range(4, 6))}
    mix(tables, [(row.nonzero()[0], row[row.nonzero()]) for row in matrix], mixed := torch.empty(4, 200).double())
    np.testing.assert_allclose(mixed, matrix @ models, rtol=0, atol=1e-14)


def test_the_sum_and_the_spread_pass_by_what_is_left_out(models):
    others = np.delete(models, [2, 8], axis=0)
    models[2, 70] = np.nan
    total, spread = sum_and_spread(torch.from_numpy(models), [2, 8])
    np.testing.assert_allclose(total, others.sum(axis=0), rtol=0, atol=1e-14)
    assert spread == pytest.approx(7 * others.var(axis=0).sum(), rel=1e-13)
