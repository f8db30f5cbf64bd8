"""A method that is written in the wrong place, or with wrong options, is refused before it can pass for another."""

import pytest
from pydantic import Field

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.config.files import load_config
from fedflower.rules import LocalRule, rule_of
from fedflower.strategies import Aggregator, Codec, FedAvg, Gossip, Parts, ServerOptimizer, Turn
from fedflower.studies.grid import read_sweep
from tests.support.experiments import prepare

FAST = {"model": "fedflower.models.probe:probe", "num-clients": 4}
KEY_OF = {FedAvg: "strategy", Gossip: "strategy", Aggregator: "aggregator", LocalRule: "local-rule"}
KEY_OF |= {Codec: "compression", ServerOptimizer: "server-optimizer"}


@pytest.fixture
def named(monkeypatch):
    """The settings that name a new subclass of `base`."""

    def define(base, **members):
        members = {"encode": None, "decode": None, **members} if base is Codec else members
        monkeypatch.setitem(
            globals(), name := f"My{base.__name__}", type(name, (base,), {"__module__": __name__, **members})
        )
        return {KEY_OF[base]: f"{__name__}:{name}"}

    return define


def load(settings):
    config = Config.parse(settings)
    (parts := Parts(config)).check()
    return parts, rule_of(config)


def unused(self, *arguments):
    raise AssertionError


@pytest.mark.parametrize(
    ("base", "name", "advice"),
    [
        (FedAvg, "aggregate_fit", r"Override `combine\(server_round, updates\)`"),
        (FedAvg, "aggregate_train", r"Override `combine\(server_round, updates\)`"),
        (FedAvg, "configure_fit", r"Override `select\(server_round\)`"),
        (FedAvg, "correction", "hook of a Turn, which the strategy names as `client_turn`"),
        (FedAvg, "start", "put `start` in a Turn"),
        (FedAvg, "mixing_row", "hook of Gossip. The hooks of FedAvg are .*reply_weight"),
        (FedAvg, "loss", "hook of a LocalRule"),
        (FedAvg, "reply_weights", "Did you mean `reply_weight`"),
        (Gossip, "next_model", "hook of FedAvg. The hooks of Gossip are .*mixing_row"),
        (Aggregator, "reply_weight", "hook of FedAvg"),
        (LocalRule, "personalize", "Did you mean `personalise`"),
        (LocalRule, "correction", "hook of a Turn"),
        (ServerOptimizer, "next_model", "The hooks of ServerOptimizer are direction, step"),
    ],
)
def test_a_misplaced_hook_is_refused_and_the_right_one_named(named, base, name, advice):
    with pytest.raises(InputError, match=f"My{base.__name__}.*{name}.*{advice}"):
        load(named(base, **{name: unused}))


def test_a_turns_hooks_are_checked_too(named):
    turn = type("MyTurn", (Turn,), {"__module__": __name__, "prepare": unused})
    with pytest.raises(InputError, match=r"MyTurn\.prepare would never be called"):
        load(named(FedAvg, client_turn=turn))


def test_a_helper_may_have_any_name(named):
    parts, _ = load(named(FedAvg, correction=lambda self: 1, next_model=lambda self, model: self.correction()))
    assert parts.strategy(4).next_model({}) == 1


@pytest.mark.parametrize("base", [FedAvg, Aggregator, Codec, ServerOptimizer, LocalRule])
def test_the_claim_about_the_fast_path_means_the_same_on_every_part(named, base):
    def is_fast(claim, **settings):
        return prepare(**FAST, **named(base, exact_on_fast_path=claim), **settings).network.fast

    by_config = classmethod(lambda cls, config: config.seed == 1)
    assert [is_fast(True), is_fast(False), is_fast(by_config, seed=1), is_fast(by_config)] == [True, False] * 2
    for wrong in (lambda self, config: False, property(lambda self: False), "no"):
        with pytest.raises(InputError, match=r"exact_on_fast_path must be True, False, or a @classmethod"):
            is_fast(wrong)


class Options:
    alpha: float = Field(0.5, gt=0)
    warm_up: bool = False
    steps: int = 2


@pytest.mark.parametrize("base", KEY_OF)
def test_every_part_can_have_typed_options(named, base):
    key = {"local-rule": "rule", "server-optimizer": "strategy"}.get(KEY_OF[base], KEY_OF[base])
    parts, rule = load(named(base, Options=Options) | {f"{key}-options": " Warm-Up = true,alpha=1e-2"})
    (kind,) = (kind for kind in (*parts.classes, rule) if issubclass(kind, base))
    assert vars(kind.options) == {"alpha": 0.01, "warm_up": True, "steps": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("alpah=1", "no option 'alpah'. Did you mean 'alpha'"),
        ("alpha=0", "strategy-options.alpha = 0: it must be greater than 0"),
        ("alpha=nan", "alpha = nan: it must be a finite number"),
        ("steps=1.5", "steps = 1.5: it must be a valid integer"),
        ("alpha=0,5", "cannot read '5'"),
        ("0.1", "cannot read '0.1'. Write NAME=VALUE .* alpha=1"),
        ("alpha=1, ALPHA=2", "sets alpha twice"),
    ],
)
def test_a_wrong_option_is_refused(named, text, message):
    with pytest.raises(InputError, match=message):
        load(named(FedAvg, Options=Options) | {"strategy-options": text})


def test_a_strategy_and_a_server_optimizer_share_their_key(named):
    own = type("Options", (), {"__annotations__": {"beta": float}, "beta": 0.0})
    settings = named(FedAvg, Options=Options) | named(ServerOptimizer, Options=own)
    parts, _ = load(settings | {"strategy-options": "alpha=2, beta=3"})
    assert (parts.strategy.options.alpha, parts.server_optimizer.options.beta) == (2, 3)


def test_a_strategys_rule_has_its_options_and_leaves_no_room_for_another(named):
    settings = named(FedAvg, Options=Options, local_rule=LocalRule) | {"strategy-options": "steps=7"}
    assert load(settings)[1].options.steps == 7
    with pytest.raises(InputError, match="brings a local rule of its own"):
        load(settings | {"local-rule": "moon"})


def test_options_can_be_set_one_by_one_in_every_place(tmp_path):
    (tmp_path / "run.toml").write_text("strategy-options.alpha = 0.25\n[rule-options]\nWarm-Up = true\n")
    config = load_config(tmp_path / "run.toml", ["strategy_options.steps=3", "strategy-options.alpha=2"])
    assert (config.strategy_options, config.rule_options) == ("alpha=2, steps=3", "warm_up=True")
    assert config.replace(strategy_options={"steps": 4}).strategy_options == "alpha=2, steps=4"
    with pytest.raises(InputError, match="without a comma"):
        load_config(None, ["strategy-options.alpha=0,5"])


def test_a_sweep_varies_options_and_runs_a_built_in_arm_once(tmp_path, named):
    own = named(FedAvg, Options=Options)["strategy"]
    axes = f'strategy = ["fedavg", "{own}"]\nstrategy-options.alpha = [0.1, 1]\nstrategy-options.steps = [5, 6]'
    (tmp_path / "sweep.toml").write_text(f"strategy-options.warm_up = true\n[axes]\n{axes}\n")
    study = read_sweep(tmp_path / "sweep.toml")
    built_in, *others = study.runs.values()
    assert (built_in.strategy, built_in.strategy_options, study.notes) == ("fedavg", "", ())
    found = [tuple(vars(Parts(config).strategy.options).values()) for config in others]
    assert found == [(0.1, True, 5), (0.1, True, 6), (1, True, 5), (1, True, 6)]
    assert list(study.runs)[-1].endswith("alpha-1-steps-6-warm_up-true")
