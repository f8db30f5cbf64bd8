"""What a newcomer finds: the commands by job, the presets, the keys, and the way from a familiar name to ours."""

import re
import tomllib

import pytest
import typer
from typer.testing import CliRunner

from fedflower.base.errors import InputError
from fedflower.cli import app
from fedflower.config import KEYS, hints
from fedflower.config.files import load_config
from fedflower.rules import RULES
from tests.support import ROOT


def output(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).output


def test_each_command_stands_under_one_job_with_a_whole_sentence():
    jobs = re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", output("--help"))[1:]
    rows = [row for _, rows in jobs for row in re.findall(r"(?m)^  (\w+) +(.*(?:\n {4,}.*)*)", rows)]
    assert sorted(name for name, _ in rows) == sorted(typer.main.get_command(app).commands)
    assert len({job for job, _ in jobs}) == len(jobs) > 3
    assert all(re.search(r"\w\.$", sentence) for _, sentence in rows)


def test_the_version_is_the_packages():
    assert output("--version").split()[1] == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_every_preset_and_sweep_is_listed_and_can_be_copied():
    listed = re.findall(r"(?m)^  (\S+)  +\S", output("presets"))
    assert sorted(listed) == sorted(file.stem for file in (ROOT / "configs").rglob("*.toml"))
    assert output("presets", "Digits_Gossip") == (ROOT / "configs" / "digits-gossip.toml").read_text()
    with pytest.raises(InputError, match="Did you mean 'digits-gossip'"):
        output("presets", "digit-gossip")


def test_keys_are_filtered_by_name_meaning_and_other_name():
    assert list(tomllib.loads(output("keys"))) == list(KEYS)
    assert list(tomllib.loads(output("keys", "skew"))) == ["dirichlet-alpha", "size-skew", "feature-skew"]
    assert output("keys", "LR").startswith("learning-rate") and output("keys", "FedAdam").startswith("server-optimizer")
    with pytest.raises(InputError, match="Did you mean 'topology'"):
        output("keys", "topolgy")


@pytest.mark.parametrize(
    ("setting", "hint"),
    [
        ("rounds=5", "Did you mean 'num-server-rounds'?"),
        ("lr=0.1", "Did you mean 'learning-rate'?"),
        ("alpha=0.5", "Did you mean 'dirichlet-alpha'?"),
        ("strategy=FedAdam", "set server-optimizer = adam."),
        ("strategy=fedprox", "set local-rule = fedprox."),
        ("strategy=ring", "set topology = ring."),
        ("local-rule=scaffold", "set strategy = scaffold."),
        ("partition=dirichle", "Did you mean 'dirichlet'?"),
        *((f"strategy={rule}", f"set local-rule = {rule}.") for rule in RULES if rule != "plain"),
    ],
)
def test_a_familiar_name_points_to_the_right_key(setting, hint):
    with pytest.raises(InputError, match=re.escape(hint)):
        load_config(None, [setting])


def test_every_hint_can_be_followed():
    assert hints._OTHER_NAMES.keys() <= KEYS.keys()
    assert not KEYS.keys() & {name for names in hints._OTHER_NAMES.values() for name in names.split()}
    for advice in hints._METHODS.values():
        assert load_config(None, map("=".join, re.findall(r"(\S+) = ([\w.-]+)", advice))).changes()
