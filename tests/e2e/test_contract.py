"""Every rule, strategy, aggregator and codec keeps the contract of `fedflower check`, through real Flower."""

import pytest

from fedflower.rules import RULES
from fedflower.runs.reader import load_run
from fedflower.strategies import AGGREGATORS, CODECS, SERVER_OPTIMIZERS, STRATEGIES
from fedflower.studies.contract import Contract

PARTS = [
    *({"aggregator": name} for name in [*AGGREGATORS, "midhinge:Midhinge"] if name != "mean"),
    *({"compression": name, "top-k-share": 0.3} for name in [*CODECS, "random_k:RandomK"] if name != "none"),
]
CASES = [
    *({"strategy": name} for name in [*STRATEGIES, "outer_momentum:OuterMomentum"]),
    *({"strategy": mode, **part} for mode in ("fedavg", "gossip") for part in PARTS),
    # Each rule under one mode. test_release.py has each under every strategy.
    *({"strategy": ("gossip", "fedavg")[index % 2], "local-rule": name} for index, name in enumerate(RULES) if index),
    {"local-rule": "label_smoothing:LabelSmoothing"},
    *({"server-optimizer": name, "server-momentum": 0.5} for name in SERVER_OPTIMIZERS if name != "none"),
    *({"strategy": name, "compression": "int8"} for name in ("scaffold", "gradient-tracking", "pfedla")),
    *({"strategy": f"tests.support.subclasses:{name}"} for name in ("SlowMomentum", "FlowerStyle", "Choosy")),
    {"strategy": "scaffold", "server-optimizer": "momentum", "server-momentum": 0.3},
    {"strategy": "push-sum", "topology": "star"},
    {"strategy": "gossip", "aggregator": "tests.support.subclasses:Smoothed"},
    {"strategy": "gossip", "local-steps": 7, "local-rule": "moon", "checkpoint-every": 2},
    {"strategy": "gossip", "topology": "two_sites:two_sites"},
    {"strategy": "cyclic", "momentum": 0.5, "keep-optimizer": True},
    {"optimizer": "adamw", "learning-rate": 0.01, "keep-optimizer": True, "lr-schedule": "cosine"},
]
# The examples run by default, and CI runs them all.
QUICK = {"outer_momentum:OuterMomentum", "fedavg-midhinge:Midhinge", "gossip-random_k:RandomK"}


def name_of(case):
    return "-".join(value for value in case.values() if isinstance(value, str))


def problems(flower, folder, settings):
    contract = Contract.of("case", settings, folder)
    checks = list(contract.checks(flower.run_all(folder, contract.queue())))
    assert len(checks) >= 4
    return {check.promise: check.problem for check in checks if check.problem}


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=name_of(case), marks=[] if name_of(case) in QUICK else pytest.mark.slow) for case in CASES],
)
def test_a_method_keeps_the_contract(flower, tmp_path, case):
    assert problems(flower, tmp_path, case) == {}
    run = load_run(tmp_path / "whole")
    is_personal = case.get("local-rule") in ("fedala", "ditto", "fedbn", "fedbabu")
    is_personal |= case.get("strategy") in ("pfedla", "alone")
    assert ("personalised_accuracy" in run.metrics[-1]) == is_personal
    says_nothing = any(":" in case.get(key, "") for key in ("strategy", "aggregator", "compression"))
    assert run.info["fast_path"] == (not says_nothing or "OuterMomentum" in name_of(case))
    has_dropouts = any(line["failures"] for line in load_run(tmp_path / "dropouts").metrics)
    assert has_dropouts == (case.get("strategy") != "pooled")


@pytest.mark.slow
def test_the_contract_catches_hidden_state_and_a_false_claim(flower, tmp_path):
    assert set(problems(flower, tmp_path, {"aggregator": "tests.support.subclasses:Careless"})) == {
        "Weights and bytes do not depend on the transport",
        "It resumes exactly",
        "The fast path is exact, or off",
    }
