"""Every rule, strategy, aggregator and codec keeps the contract of `fedflower check`. A few do so on real Flower."""

import pytest

from fedflower.rules import RULES
from fedflower.runs.reader import load_run
from fedflower.strategies import AGGREGATORS, CODECS, SERVER_OPTIMIZERS, STRATEGIES
from fedflower.strategies.hooks import HOOK_LOG
from fedflower.studies.contract import Contract, check_hooks_were_called
from tests.support import in_process
from tests.support.real_flower import SMALL, bits

PARTS = [
    *({"aggregator": name} for name in [*AGGREGATORS, "midhinge:Midhinge"] if name != "mean"),
    *({"compression": name, "top-k-share": 0.3} for name in [*CODECS, "random_k:RandomK"] if name != "none"),
]
PUBLISHED = ["fed_dyn:FedDyn", "fed_nova:FedNova", "power_of_choice:PowerOfChoice", "ifca:Ifca"]
CASES = [
    *({"strategy": name} for name in [*STRATEGIES, "outer_momentum:OuterMomentum"] if name != "ridge"),
    {"strategy": "gossip", "train-only": "lora", "lora-rank": 8, "head-start": "ridge"},
    *({"strategy": mode, **part} for mode in ("fedavg", "gossip") for part in PARTS),
    # Each rule under one mode. A shorter test below has each under four strategies.
    *({"strategy": ("gossip", "fedavg")[index % 2], "local-rule": name} for index, name in enumerate(RULES) if index),
    {"local-rule": "label_smoothing:LabelSmoothing"},
    *({"server-optimizer": name, "server-momentum": 0.5} for name in SERVER_OPTIMIZERS if name != "none"),
    *({"strategy": name, "compression": "int8"} for name in ("scaffold", "gradient-tracking", "pfedla")),
    *({"strategy": f"tests.support.subclasses:{name}"} for name in ("SlowMomentum", "Choosy")),
    *({"strategy": name} for name in PUBLISHED),
    {"strategy": "scaffold", "server-optimizer": "momentum", "server-momentum": 0.3},
    {"strategy": "push-sum", "topology": "star"},
    {"strategy": "gossip", "aggregator": "tests.support.subclasses:Smoothed"},
    {"strategy": "gossip", "local-steps": 7, "local-rule": "moon", "checkpoint-every": 2},
    {"strategy": "gossip", "topology": "two_sites:two_sites"},
    {"strategy": "cyclic", "momentum": 0.5, "keep-optimizer": True},
    {"optimizer": "adamw", "learning-rate": 0.01, "keep-optimizer": True, "lr-schedule": "cosine"},
]
# One of each way in which models and state travel.
ON_FLOWER = [
    {"strategy": "outer_momentum:OuterMomentum"},
    {"strategy": "gossip", "compression": "random_k:RandomK", "top-k-share": 0.3},
    {"strategy": "fedavg", "compression": "top-k", "top-k-share": 0.3},
    {"strategy": "pfedla", "compression": "int8"},
    {"strategy": "scaffold", "server-optimizer": "momentum", "server-momentum": 0.3},
    {"strategy": "cyclic", "momentum": 0.5, "keep-optimizer": True},
    {"strategy": "gradient-tracking"},
    {"strategy": "gossip", "local-steps": 7, "local-rule": "moon", "checkpoint-every": 2},
    {"strategy": "power_of_choice:PowerOfChoice"},
    {"strategy": "ifca:Ifca"},
]
# The examples run by default, and CI runs them all.
QUICK = {"outer_momentum:OuterMomentum", "fedavg-midhinge:Midhinge", "gossip-random_k:RandomK"}
PERSONAL = ("fedala", "ditto", "fedbn", "fedbabu", "pfedla", "alone", "ifca:Ifca")


def name_of(case):
    return "-".join(value for value in case.values() if isinstance(value, str))


def problems(host, folder, settings):
    contract = Contract.of("case", settings, folder)
    checks = list(contract.checks(host.run_all(folder, contract.queue())))
    assert len(checks) >= 4
    return {check.promise: check.problem for check in checks if check.problem}


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=name_of(case), marks=[] if name_of(case) in QUICK else pytest.mark.slow) for case in CASES],
)
def test_a_method_keeps_the_contract(request, tmp_path, case):
    host = request.getfixturevalue("flower") if case in ON_FLOWER else in_process
    assert problems(host, tmp_path, case) == {}
    run = load_run(tmp_path / "whole")
    is_personal = case.get("local-rule") in PERSONAL or case.get("strategy") in PERSONAL
    assert ("personalised_accuracy" in run.metrics[-1]) == is_personal
    says_nothing = any(":" in case.get(key, "") for key in ("strategy", "aggregator", "compression"))
    assert run.info["fast_path"] == (
        not says_nothing or name_of(case) in ("outer_momentum:OuterMomentum", *PUBLISHED[:3])
    )
    has_dropouts = any(line["failures"] for line in load_run(tmp_path / "dropouts").metrics)
    assert has_dropouts == (case.get("strategy") not in ("pooled", "power_of_choice:PowerOfChoice"))  # it asks first


def test_every_case_for_flower_is_in_the_matrix():
    assert [case for case in ON_FLOWER if case not in CASES] == []


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "gossip", "cyclic", "pfedla"])
def test_every_rule_trains_under_a_strategy_in_a_way_of_its_own(tmp_path, strategy):
    settings = {"strategy": strategy, "model": "fedflower.models.probe:probe", "num-server-rounds": 3, "eval-every": 0}
    settings |= {"fraction-train": 0.75, "fedala-max-epochs": 2, "fedbabu-epochs": 1, "personalised-samples": 20}
    runs = {rule: in_process.run(tmp_path / rule, SMALL | settings | {"local-rule": rule}) for rule in RULES}
    for rule, run in runs.items():
        assert not any(line["failures"] for line in run.metrics), rule
        losses = [line.get("moon_cross_entropy", line["train_loss"]) for line in run.metrics]
        assert losses[-1] < losses[0], rule
        assert ("personalised_accuracy" in run.metrics[-1]) == (rule in PERSONAL or strategy in PERSONAL), rule
    # Ditto leaves the shared model to plain training.
    assert [rule for rule, run in runs.items() if bits(run.path) == bits(tmp_path / "plain")] == ["plain", "ditto"]


@pytest.mark.slow
def test_the_contract_catches_hidden_state_and_a_false_claim(tmp_path):
    assert set(problems(in_process, tmp_path, {"aggregator": "tests.support.subclasses:Careless"})) == {
        "Weights and bytes do not depend on the transport",
        "It resumes exactly",
        "The fast path is exact, or off",
    }


@pytest.mark.parametrize(
    ("key", "name", "base", "uncalled"),
    [
        ("local-rule", "Detached", "plain", "Detached.personalise. "),
        ("strategy", "PassesItsHookBy", "fedavg", "PassesItsHookBy.next_model or Unasked.answer. "),
    ],
)
def test_the_contract_catches_a_method_that_does_nothing(tmp_path, monkeypatch, key, name, base, uncalled):
    monkeypatch.setenv(HOOK_LOG, str(tmp_path))
    contract = Contract.of("case", {key: f"tests.support.subclasses:{name}"}, tmp_path)
    assert list(problems(in_process, tmp_path, contract.config.to_dict())) == [f"It differs from {key} = {base}"]
    (check,) = check_hooks_were_called([contract], tmp_path)
    assert check.problem.startswith(f"No run called {uncalled}")
