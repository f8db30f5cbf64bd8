"""The attributes of a part come back from a checkpoint as they were."""

import json
from collections import Counter, defaultdict, deque
from itertools import count
from types import SimpleNamespace

import numpy as np

from fedflower.strategies.memory import Memory


def test_what_changed_is_restored_and_the_rest_is_left_to_the_constructor():
    part, fresh, arrays = SimpleNamespace(rate=0.1, steps=0), SimpleNamespace(rate=0.5, steps=0), {}
    memory = Memory(part)
    vars(part).update(
        steps=3,
        best=float("inf"),
        seen={(1, "a"): {2, 3}},
        last=deque([np.float32(1.5)], maxlen=2),
        by_client=defaultdict(list, {4: [np.arange(3)]}),
        votes=Counter("aab"),
        rng=np.random.default_rng(1),
    )
    stored, unstored = memory.save("part", arrays)
    Memory(fresh).load(json.loads(json.dumps(stored, allow_nan=False)), arrays)
    assert (unstored, fresh.rate) == ([], 0.5)
    assert fresh.rng.random() == part.rng.random()
    for name in ("steps", "best", "seen", "last", "by_client", "votes"):
        assert repr(getattr(fresh, name)) == repr(getattr(part, name))


def test_what_cannot_be_stored_is_named():
    memory = Memory(part := SimpleNamespace())
    part.numbers = count()
    assert memory.save("part", {}) == ({}, ["`numbers`, a count"])
