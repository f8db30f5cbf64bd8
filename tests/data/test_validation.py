"""Holding training images out."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedflower.config import Config
from fedflower.data.validation import hold_out

LABELS = np.repeat([0, 1, 2, 3], [200, 40, 2, 1])


@given(st.lists(st.lists(st.integers(0, len(LABELS) - 1), max_size=80), min_size=1, max_size=5), st.integers(0, 9))
def test_no_client_trains_on_a_validation_image_and_none_is_lost(dealt, seed):
    rows = [np.array(each, dtype=int) for each in [[0, 1], *dealt]]
    training, validation = hold_out(Config.parse({"validation-share": 0.2, "seed": seed}), LABELS, rows)
    held_out = np.concatenate(validation).tolist()
    assert len(held_out) == len(set(held_out)) > 0
    for own, trained, scored in zip(rows, training, validation, strict=True):
        assert trained.tolist() == [row for row in own if row not in held_out]
        assert set(scored) <= set(own)


def test_each_class_and_each_client_gives_its_share():
    rows = [np.arange(start, len(LABELS), 2) for start in (0, 1)]
    _, validation = hold_out(Config.parse({"validation-share": 0.1}), LABELS, rows)
    assert np.bincount(LABELS[np.concatenate(validation)], minlength=4).tolist() == [20, 4, 1, 0]
    assert [np.bincount(LABELS[own])[:2].tolist() for own in validation] == [[10, 2], [10, 2]]
