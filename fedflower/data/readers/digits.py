"""The handwritten digits that ship with scikit-learn."""

import numpy as np

from fedflower.data.account import Account
from fedflower.data.source import EncodedSplit, Source

_DARKEST = 16


def read_digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * (255 / _DARKEST)).astype(np.uint8)
    part = EncodedSplit(
        digits.target.astype(np.int64),
        lambda rows: list(images[list(rows)]),
        lambda row: f"digit {row}",
        source_rows=np.arange(len(images)),
    )
    account = Account(len(images), {"training images": "scikit-learn's digits"})
    return Source(tuple(map(str, digits.target_names)), part, account=account, is_fixed=True)
