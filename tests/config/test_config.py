import tomllib

import pytest

from fedflower.base.errors import InputError
from fedflower.config import FIELDS, Config
from fedflower.config.files import load_config, preset_folder
from fedflower.experiment.graphs import topology_of
from fedflower.rules import rule_class
from fedflower.studies.grid import read_sweep
from tests.support import ROOT
from tests.support.real_flower import fedflower


def test_pyproject_declares_every_key_with_its_default():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    assert repr(declared) == repr(Config().to_dict())


def test_the_docs_hold_the_generated_reference():
    done = fedflower("keys", "--markdown")
    assert (done.returncode, done.stdout.count("\n")) == (0, 2 + len(Config.model_fields))
    assert done.stdout in (ROOT / "docs" / "configuration.md").read_text()


@pytest.mark.parametrize("file", sorted(preset_folder().glob("*.toml")), ids=lambda file: file.stem)
def test_presets_are_valid_for_fedflower_and_for_flwr_run(file):
    assert set(tomllib.loads(file.read_text())) <= set(FIELDS)
    assert load_config(file.stem) == load_config(file) != Config()
    rule_class(load_config(file).local_rule)


SWEEP_SIZES = {
    "cpu-baselines": 48,
    "cpu-compression": 18,
    "cpu-privacy": 12,
    "cpu-resnet50-weights": 2,
    "cpu-robustness": 27,
    "digits-outliers": 45,
    "cpu-bandwidth": 27,
    "cpu-bandwidth-long": 18,
    "cpu-collapse": 12,
    "cpu-participation": 12,
    "cpu-transformers": 24,
    "modes-bandwidth": 3 * 6 * 9,
    "modes-batch-size-fedavg": 24,
    "modes-batch-size-gossip": 24,
    "modes-collapse": 20,
    "modes-participation": 5 * 6 * 10,
    "transformers-cka": 4,
    "transformers-rules": 12,
    "transformers-s1": 8,
    "transformers-s2": 16,
}


@pytest.mark.parametrize("name", sorted(file.stem for file in preset_folder().glob("sweeps/*.toml")))
def test_sweeps_are_valid(name):
    study = read_sweep(name)
    runs = study.runs | study.trials
    assert len(runs) == SWEEP_SIZES[name]
    for config in runs.values():
        rule_class(config.local_rule)
        topology_of(config)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("num-client=5", "Unknown key 'num-client'. Did you mean 'num-clients'?"),
        ("num-clients=many", "num-clients = 'many': it must be of type integer."),
        ("num-clients=2.5", "num-clients = 2.5: it must be of type integer."),
        ("num-clients=0", "num-clients = 0: it must be greater than or equal to 1."),
        ("num-clients=20001", "less than or equal to 20000"),
        ("learning-rate=nan", "learning-rate = nan: it must be a finite number."),
        ("learning-rate=0,1", "learning-rate = '0,1'"),
        ("fast-path=maybe", "fast-path = 'maybe': it must be of type boolean."),
        ("strategy=gosip", "Did you mean 'gossip'?"),
        ("keep-rounds=31", "Choose from 1 to 30"),
        ("keep-clients=a", "keep-clients: cannot read 'a'"),
        ("seed", "needs the form KEY=VALUE"),
    ],
)
def test_bad_settings_name_the_key(setting, message):
    with pytest.raises(InputError) as refusal:
        load_config(None, [setting])
    assert message in str(refusal.value)


def test_a_boolean_is_not_a_number():
    with pytest.raises(InputError, match="seed = True"):
        Config.parse({"seed": True})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_as_people_save_it(tmp_path, monkeypatch, encoding, newline):
    (data := tmp_path / "mes données" / "café photos").mkdir(parents=True)
    (weights := tmp_path / "first.safetensors").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    lines = [
        'Strategy = "Gossip"',
        'topology = " Ring "',
        "fraction_train\xa0=\xa01",
        "num-clients = 20.0",
        'dataset = "café photos"',
        'init-weights = "~/first.safetensors"',
        "keep-rounds = [2, 4]",
    ]
    (file := data.parent / "my run.toml").write_bytes(newline.join(lines).encode(encoding))
    assert load_config(file).changes() == {
        "strategy": "gossip",
        "topology": "ring",
        "fraction-train": 1.0,
        "num-clients": 20,
        "dataset": str(data),
        "init-weights": str(weights),
        "keep-rounds": "2,4",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1\nstrategy = gossip\n", "strategy = gossip\nWrite one"),
        ("num_clients = 1\nnum-clients = 2\n", "sets num-clients twice"),
        ("# nothing yet\n", "sets no key"),
        ('seed = "3"', "without quotes"),
        ("[axes]\nseed = [1]\n", "use `fedflower sweep`"),
    ],
)
def test_bad_files_say_where(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "run.toml")


def test_a_folder_cannot_shadow_a_built_in_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("ring", "digits"):
        (tmp_path / name).mkdir()
    assert load_config(None, ["topology=ring", "dataset=digits"]).changes() == {"topology": "ring"}


def test_another_topology_drops_a_stored_graph(tmp_path):
    (tmp_path / "config.toml").write_text('topology = "sites.csv"\ntopology-data = "stored"')
    assert load_config(tmp_path / "config.toml").topology_data == "stored"
    assert load_config(tmp_path / "config.toml", ["topology=rnig"]).topology_data == ""


def test_a_remote_run_keeps_the_servers_paths_as_typed():
    assert load_config(None, ["dataset=~/images"], remote=True).dataset == "~/images"
