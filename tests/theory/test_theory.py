"""The theory's calculators, and the advice that rests on them."""

import json
import sys
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from fedflower import theory
from fedflower.base.errors import InputError
from fedflower.cli.advise import advise as advise_command
from fedflower.theory import Constants, Training
from fedflower.topologies import build

CONSTANTS = Constants(smoothness=1, noise=1, lipschitz=1, loss_ceiling=2.3, c=0.5)
TRAINING = Training(clients=100, rounds=1000, local_steps=50, samples=500)


def command(*arguments):
    app = typer.Typer(rich_markup_mode=None)
    app.command()(advise_command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


@pytest.mark.parametrize(
    ("mode", "tau0", "closed"),
    [
        (10, 7.2309, 0.0083815),
        (100, 1.5578, 0.0180574),
        ("full", 1.5578, 0.0180574),
        ("exp", 124.165, 1.43923),
        ("ring", 3635.70, 42.1423),
    ],
)
def test_bounds_match_the_reference_values(mode, tau0, closed):
    if isinstance(mode, int):
        bound = theory.fedavg_bound(CONSTANTS, TRAINING, mode)
    else:
        bound = theory.gossip_bound(CONSTANTS, TRAINING, build(mode, 100).kappa())
    assert (bound.tau0, bound.closed) == pytest.approx((tau0, closed), rel=5e-5)
    assert bound.vacuous == (mode == "ring")


def test_every_constant_enters_as_in_the_theorems():
    constants, training = Constants(3, 5, 7, 11, 0.25), Training(16, 20, 30, 40)
    fedavg, gossip = theory.fedavg_bound(constants, training, 6), theory.gossip_bound(constants, training, 2)
    factor = 49 / 16
    assert fedavg.closed == pytest.approx(4 / 40 * (35 / 3) ** 0.8 * 6**0.2 / 16 * (11 * 600) ** 0.2)
    assert gossip.closed == pytest.approx(4 / 40 * (35 / 3 * factor) ** 0.8 * (11 * 600) ** 0.2)
    assert theory.fedavg_excess_risk(constants, training, 6) == pytest.approx(1 / 3600 + 3600**0.2 / 16)
    assert theory.gossip_excess_risk(constants, training, 2) == pytest.approx(1 / 20 + factor**0.8 * 600**0.2)


def test_tau_is_clamped_and_the_tightest_bound_is_the_minimum():
    bound = theory.fedavg_bound(CONSTANTS, TRAINING, 10)
    assert bound.at(bound.tau0) == pytest.approx(0.0066524, rel=1e-4)
    assert (bound.at(0), bound.at(1e9)) == (bound.at(1), bound.at(50_000))
    assert bound.tightest == pytest.approx(min(bound.at(tau / 100) for tau in range(100, 2000)))


@pytest.mark.parametrize(
    ("kind", "slope"), [("ring", 1.5), ("star", 0.49), ("grid", 0.44), ("exp", -0.36), ("full", -1)]
)
def test_collapse_slopes(kind, slope):
    assert theory.collapse_slope(kind) == pytest.approx(slope, abs=0.006)


def test_participation_and_the_hardware_rule():
    assert theory.best_participation(100) == pytest.approx(31.6, abs=0.05)
    assert theory.hardware_threshold(4, 2) == pytest.approx(16)
    assert theory.centralized_wins(16, 4, 2)
    assert not theory.centralized_wins(17, 4, 2)


def test_matched_bandwidth():
    assert [theory.matched_clients(kind, 100) for kind in ("ring", "grid", "full", "one-peer-exp")] == [3, 5, 100, 2]
    assert [theory.matched_clients("exp", size) for size in (1, 100, 128, 200, 500)] == [1, 7, 7, 8, 9]
    assert theory.matched_clients("ring", 2) == 2
    assert theory.matched_clients(build("ring", 100).power(4), 100) == 9


def test_a_strong_server_wins():
    advice = theory.advise(TRAINING, 4, 10, CONSTANTS)
    assert advice.centralized_wins
    assert advice.options[0].settings == {"strategy": "fedavg", "clients-per-round": 32}


def test_without_a_server_the_best_graph_that_fits_leads():
    advice = theory.advise(TRAINING, 4, 0, CONSTANTS)
    fitting = [option.settings.get("topology") for option in advice.options if option.fits]
    assert fitting == ["random-regular", "grid", "ring", "one-peer-exp"]


def test_the_command_says_what_the_theory_cannot():
    output = command("--clients", 100, "--connections", 2)
    for phrase in ("Inconclusive", "(vacuous)", "placeholders", "clients-per-round=2", "outside"):
        assert phrase in output


def test_the_command_takes_sizes_and_constants_from_a_run(tmp_path, monkeypatch):
    (tmp_path / "run.json").write_text('{"format_version": 1, "status": "finished"}')
    (tmp_path / "config.toml").write_text("num-clients = 2\nnum-server-rounds = 7\nlocal-epochs = 3\nbatch-size = 2")
    (tmp_path / "partition.json").write_text('{"clients": [[0, 1, 2], [3, 4, 5]]}')
    estimator = SimpleNamespace(estimate_constants=lambda folder: Constants(2, 3, 4, 5, 0.25))
    monkeypatch.setitem(sys.modules, "fedflower.analysis.constants", estimator)
    answer = json.loads(command("--from-run", tmp_path, "--noise", 9, "--json"))
    assert answer["training"] == {"clients": 2, "rounds": 7, "local_steps": 6, "samples": 3}
    assert list(answer["constants"].values()) == [2, 9, 4, 5, 0.25]


@pytest.mark.parametrize(
    ("option", "value"),
    [("c", 1), ("clients", 0), ("clients", 10**6), ("connections", 0), ("server-factor", "nan"), ("smoothness", 0)],
)
def test_bad_numbers_name_their_option(option, value):
    with pytest.raises(InputError, match=f"^{option} = "):
        command(f"--{option}", value)
