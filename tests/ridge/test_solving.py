"""The closed forms, against refitting with scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from fedflower.base.errors import InputError
from fedflower.ridge import sums as sums_module
from fedflower.ridge.novelty import histogram, threshold_from
from fedflower.ridge.solving import Solver
from fedflower.ridge.sums import Sums, check_size, largest_noise_eigenvalue

RNG = np.random.default_rng(0)
LABELS = RNG.integers(0, 3, 60)
FEATURES = RNG.normal(size=(60, 7)) + np.eye(7)[LABELS]
WEIGHTS = np.array([1.0, 0.5, 3.0])


def refitted(rows, penalty):
    model = Ridge(penalty, fit_intercept=False, solver="cholesky")
    return model.fit(normalize(FEATURES[rows]), np.eye(3)[LABELS[rows]], WEIGHTS[LABELS[rows]]).coef_.T


def test_the_sums_of_any_parts_give_the_pooled_head(monkeypatch):
    monkeypatch.setattr(sums_module, "_ROWS_AT_ONCE", 7)
    parts = [Sums.of(FEATURES[rows], LABELS[rows], WEIGHTS).to_arrays() for rows in np.split(np.arange(60), [0, 1, 25])]
    total = Sums.from_arrays({name: sum(part[name] for part in parts) for name in parts[0]})
    np.testing.assert_allclose(Solver(total).head(0.3), refitted(np.arange(60), 0.3), atol=1e-10)


def test_left_out_outputs_and_leverages_are_those_without_the_group():
    groups, rows = np.concatenate([np.arange(40), 100 + np.arange(20) % 3]).astype(np.uint64), normalize(FEATURES)
    solver = Solver(Sums.of(FEATURES, LABELS, WEIGHTS))
    outputs, leverages = next(solver.left_out(rows, LABELS, WEIGHTS[LABELS], groups, [0.3]))
    for row in range(60):
        others = groups != groups[row]
        gram = (rows[others].T * WEIGHTS[LABELS[others]]) @ rows[others] + 0.3 * np.eye(7)
        np.testing.assert_allclose(outputs[row], rows[row] @ refitted(others, 0.3), atol=1e-8)
        assert leverages[row] == pytest.approx(rows[row] @ np.linalg.solve(gram, rows[row]))


def test_one_image_moves_the_release_by_one_deviation_of_its_noise_over_the_multiplier():
    width, multiplier = 300, 2.0
    empty = Sums.of(np.zeros((0, width)), np.zeros(0, int), np.ones(200))
    noise = empty.noised(multiplier)
    assert not noise.mass.any() and noise.length == 0
    upper = np.triu_indices(width, 1)
    deviations = noise.gram[upper].std(), np.diag(noise.gram).std(), noise.targets.std()
    assert deviations[1] == pytest.approx(2**0.5 * deviations[0], rel=0.25)
    for feature in (1e6 * RNG.normal(size=(1, width)), np.eye(width)[:1]):
        one = Sums.of(feature, np.array([5]), np.ones(200))
        squares = (one.gram[upper] ** 2).sum(), (np.diag(one.gram) ** 2).sum() / 2, (one.targets**2).sum()
        distance = np.sqrt((squares[0] + squares[1]) / deviations[0] ** 2 + squares[2] / deviations[2] ** 2)
        assert distance == pytest.approx(1 / multiplier, rel=0.02)
    assert np.linalg.eigvalsh(noise.gram)[-1] == pytest.approx(largest_noise_eigenvalue([multiplier], width), rel=0.1)
    with pytest.raises(InputError, match="without noise"):
        empty.noised(0.0)


def test_sums_that_would_not_fit_are_refused():
    check_size(4096, 1000, "wide")
    with pytest.raises(InputError, match=r"8,192 features.*269 MB.*limit is 128 MB"):
        check_size(8192, 10, "wider")


def test_the_threshold_marks_a_twentieth_of_the_first_scores_that_are_enough():
    scores = RNG.uniform(1, 20, 4000)
    assert np.mean(scores < threshold_from(histogram(scores[:19]), histogram(scores))) == pytest.approx(
        0.049, abs=0.003
    )
    assert threshold_from(histogram(scores[:19])) is None
