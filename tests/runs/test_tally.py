"""Scores from a tally, with scikit-learn as the oracle."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedflower.runs.scores import SiteScore
from fedflower.runs.tally import Tally

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5)), min_size=2, max_size=60))
def test_the_scores_are_scikit_learns_also_when_joined_and_sent(pairs):
    truth, guesses = np.array(pairs).T
    halves = [Tally.of(truth[part], guesses[part], 1.5) for part in (slice(0, 1), slice(1, None))]
    tally = Tally.joined(Tally.from_metrics(half.to_metrics("test."), "test.", 6) for half in halves)
    assert tally.accuracy == pytest.approx(metrics.accuracy_score(truth, guesses))
    assert tally.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(truth, guesses))
    assert tally.macro_f1 == pytest.approx(metrics.f1_score(truth, guesses, average="macro"))
    assert tally.loss == 3 / len(truth)
    stored = Tally.from_json(tally.to_json())
    assert (stored.matrix(6) == metrics.confusion_matrix(truth, guesses, labels=range(6))).all()


def test_guessing_the_commonest_class_cannot_flatter():
    tally = Tally.of(np.repeat(range(5), [76, 6, 6, 6, 6]), np.zeros(100, dtype=int))
    assert tally.is_imbalanced
    assert (tally.accuracy, tally.majority("accuracy")) == (0.76, 0.76)
    assert (tally.balanced_accuracy, tally.majority("balanced_accuracy")) == (0.2, 0.2)


def test_a_site_without_test_images_is_judged_on_the_classes_that_it_holds():
    tally = Tally.of(np.array([0, 0, 1, 1, 2, 2]), np.array([0, 0, 1, 0, 0, 0]))
    assert SiteScore.estimated(tally, [30, 10, 0]) == SiteScore((30 + 5) / 40, 0.75, 0)
