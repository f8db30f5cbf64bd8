"""Every rule and strategy, through real Flower: it learns, it repeats, and it resumes to the same bits."""

import pytest

from fedflower.rules import RULES
from tests.support.real_flower import bits, finished, results, simulate_all

BASE = {
    "num-clients": 5,
    "clients-per-round": 4,
    "samples-per-client": 80,
    "dirichlet-alpha": 1.0,
    "local-epochs": 2,
    "batch-size": 16,
    "num-server-rounds": 6,
    "eval-every": 3,
    "topology": "ring",
    "model": "tests.support.plugins:with_batchnorm",
    "personalised-samples": 50,
    "fedala-max-epochs": 3,
    "fedbabu-epochs": 1,
    "report": False,
}
CASES = {
    **{f"{mode}-{rule}": {"strategy": mode, "local-rule": rule} for mode in ("fedavg", "gossip") for rule in RULES},
    "cyclic": {"strategy": "cyclic", "momentum": 0.5, "keep-optimizer": True},
    "pfedla": {"strategy": "pfedla"},
    "adamw": {
        "optimizer": "adamw",
        "learning-rate": 0.01,
        "keep-optimizer": True,
        "lr-schedule": "cosine",
        "schedule-rounds": 6,
    },
    "dropouts": {
        "strategy": "gossip",
        "local-rule": "moon",
        "dropout-rate": 0.25,
        "quorum": 0.1,
        "checkpoint-every": 2,
    },
    "own-rule": {"local-rule": "label_smoothing:LabelSmoothing", "rule-options": "0.2"},
    "own-topology": {"strategy": "gossip", "topology": "two_sites:two_sites"},
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, queue = tmp_path_factory.mktemp("contract"), {}
    for name, changes in CASES.items():
        queue[name] = BASE | changes
        queue[f"{name}-by-value"] = BASE | changes | {"transport": "arrays"}
        queue[f"{name}-half"] = BASE | changes | {"num-server-rounds": 3}
        queue[f"{name}-resumed"] = {"resume": str(folder / f"{name}-half"), "resume-rounds": 6}
    return simulate_all(folder, queue, nodes=4)


@pytest.mark.parametrize("name", CASES)
def test_learns(outcomes, name):
    has_no_global_model = name.endswith(("fedbn", "pfedla"))
    is_personal = has_no_global_model or name.endswith(("fedala", "ditto", "fedbabu"))
    last = finished(outcomes[name]).metrics[-1]
    assert ("personalised_accuracy" in last) == is_personal
    assert last.get("personalised_accuracy", 1) > 0.7
    assert has_no_global_model or last["test_accuracy"] > 0.7
    assert bool(sum(len(line["failures"]) for line in finished(outcomes[name]).metrics)) == (name == "dropouts")


@pytest.mark.parametrize("variant", ["by-value", "resumed"])
@pytest.mark.parametrize("name", CASES)
def test_gives_the_same_bits(outcomes, name, variant):
    first, again = finished(outcomes[name]), finished(outcomes[f"{name}-{variant}"])
    assert bits(again.path) == bits(first.path)
    assert results(again.path) == results(first.path)
