import csv
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedflower.analysis.stability import drift
from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.report.comparison import compare_runs
from fedflower.runs.folder import kept_model_file, set_status
from fedflower.runs.reader import load_run
from fedflower.studies.grid import read_sweep
from fedflower.studies.modes import comparison_study
from tests.support.plugins import faulty
from tests.support.real_flower import SMALL, as_options, bits, fedflower, finished, snapshot


def sweep_of(tmp_path, text, overrides=None):
    (tmp_path / "sweep.toml").write_text(text)
    return read_sweep(tmp_path / "sweep.toml", overrides)


def test_compare_pairs_each_graph_with_fedavg_at_one_and_two_times_its_bandwidth():
    runs = comparison_study(Config(), ["ring", "grid", "exp"], 2).runs.values()
    modes = [config.topology if config.strategy == "gossip" else config.clients_per_round for config in runs]
    assert modes == ["ring", 3, 6, "grid", 5, 10, "exp", 7, 14] * 2
    assert [config.seed for config in runs] == [0] * 9 + [1] * 9


def test_combinations_that_mean_the_same_run_merge(tmp_path):
    study = sweep_of(
        tmp_path, 'Num_Clients = 8\n[axes]\nstrategy = ["FedAvg", "gossip"]\ntopology = ["ring", "Star"]\n'
    )
    assert list(study.runs) == ["fedavg", "gossip_ring", "gossip_star"]
    assert {config.num_clients for config in study.runs.values()} == {8}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1", r"needs an \[axes\] table"),
        ("[axis]\nseed = [1]", r"has the table \[axis\]"),
        ("[axes]\nseed = []", "the axis seed must be a list with at least one value"),
        ("[axes]\nseed = 3", "the axis seed must be a list"),
        ("[axes]\nsead = [1]", "Did you mean 'seed'"),
        ('[axes]\nseed = [1, "two"]', "seed = 'two'"),
        ('baseline = "Our"\n[axes]\narm = [{ name = "Ours" }]', "must be the name of an arm.*Did you mean 'Ours'"),
        ('[axes]\noutput-dir = ["a"]', "cannot be an axis"),
        (f"[axes]\nseed = {list(range(50))}\nbatch-size = {list(range(1, 51))}", "2,500 runs, and the limit is 2,000"),
    ],
)
def test_bad_sweeps_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        sweep_of(tmp_path, text)


@pytest.mark.slow
def test_a_sweep_goes_on_after_failures_then_skips_and_resumes(tmp_path):
    broken = faulty(faults={"3/0": "raise"}) | {"quorum": 1.0, "fraction-train": 1.0}
    cases = ", ".join(f"{key} = {json.dumps(value)}" for key, value in broken.items())
    text = f'[axes]\ncase = [{{ {cases} }}, {{ local-rule = "fedbn" }}, {{ seed = 1 }}, {{ seed = 2 }}]\n'
    names, study = list(sweep_of(tmp_path, text).runs), tmp_path / "study"
    command = ["sweep", tmp_path / "sweep.toml", "--out", study, *as_options(SMALL)]

    done = fedflower(*command)
    assert done.returncode == 1
    assert done.stderr.index("They need about") < done.stderr.index("[1/3]")
    assert "a fault in the rule" in done.stderr
    assert sorted(json.loads((study / "study.json").read_text())["failures"]) == sorted(names[:2])
    assert (study / "flower.log").read_text().count("Starting Flower Simulation") == 1
    assert (study / "report.html").exists()

    untouched, resumed = snapshot(study / "runs" / "seed-1"), study / "runs" / "seed-2"
    expected = bits(resumed)
    set_status(resumed, "running")
    (resumed / "model.safetensors").unlink()
    assert "1 finished, 2 to resume" in fedflower(*command).stderr
    assert (load_run(resumed).status, bits(resumed)) == ("finished", expected)

    shutil.rmtree(study / "runs" / names[0])
    assert "was run with batch-size = 10, not 5" in fedflower(*command, "--set", "batch-size=5").stderr
    assert snapshot(study / "runs" / "seed-1") == untouched


@pytest.mark.slow
def test_compare_tunes_each_mode_and_shares_split_and_first_model_within_a_seed(tmp_path):
    options = as_options(SMALL | {"num-clients": 8, "clip-norm": 0, "weight-decay": 10, "num-server-rounds": 4})
    done = fedflower(
        "compare", "--out", tmp_path, "--topologies", "ring", "--seeds", 2, "--tune", "100,0.001", *options
    )
    assert done.returncode == 0, done.stderr
    assert all(name in done.stdout for name in ("DFedAvg ring", "FedAvg-3", "FedAvg-6", "report.html"))
    assert "6 trials and 6 runs" in done.stderr and done.stderr.count("rate-100.0: Diverged.") == 3
    assert done.stderr.count("Test accuracy") == 6 and done.stdout.count("bandwidth: ") == 2
    assert done.stdout.count("the best learning-rate, 0.001, is the lowest that was tried") == 3
    assert list(tmp_path.rglob("report.html")) == [tmp_path / "report.html"]
    beginnings = {}
    for run in map(load_run, (tmp_path / "runs").iterdir()):
        beginning = str(run.partition), (run.path / "checkpoint" / "initial.safetensors").read_bytes()
        beginnings.setdefault(beginning, []).append(run.config.seed)
    assert sorted(beginnings.values()) == [[0, 0, 0], [1, 1, 1]]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    options = ["--participation", "0.25", "--topologies", "ring", "--repeats", 2, *as_options(SMALL)]
    done = fedflower("stability", "--out", folder, *options)
    assert done.returncode == 0, done.stderr
    return folder, {run.name: load_run(run) for run in (folder / "runs").iterdir()}


@pytest.mark.slow
def test_twins_with_no_substitution_are_exactly_0_apart(flower, twins, tmp_path):
    originals = {name: run for name, run in twins[1].items() if not run.config.substitution}
    again = flower.run_all(
        tmp_path, {name: run.config.to_dict() | {"output-dir": str(tmp_path / name)} for name, run in originals.items()}
    )
    assert len(again) == 2
    for name, original in originals.items():
        found = drift(original, [finished(again[name])])
        assert not np.any([found.distance, found.client_distance, found.largest_loss_change])


@pytest.mark.slow
def test_twins_part_when_the_replaced_image_is_first_used(twins):
    folder, runs = twins
    original, distances = runs["fedavg_fraction-train-0.25_substitution-0"], []
    for twin in (runs[f"fedavg_fraction-train-0.25_substitution-{repeat}"] for repeat in (1, 2)):
        ((client, _),) = np.argwhere(np.array(twin.partition) != np.array(original.partition))
        has_trained = np.cumsum([client in line["clients"] for line in original.metrics]) > 0
        assert (drift(original, [twin]).distance > 0).tolist() == has_trained.tolist()
        one, other = (load_file(kept_model_file(run.path, 4)) for run in (original, twin))
        distances.append(np.linalg.norm(np.concatenate([(one[key] - other[key]).ravel() for key in one])))
    with open(folder / "stability.csv") as file:
        rows = {(row["setting"], row["round"]): row for row in csv.DictReader(file)}
    assert float(rows["FedAvg-1", "4"]["distance"]) == pytest.approx(np.mean(distances), rel=1e-5)
    assert float(rows["DFedAvg ring", "1"]["client_distance"]) > 0
    assert (folder / "stability.png").exists()


IDLE_AXES = {
    'local-rule = ["plain", "moon"]\nmoon-mu = [1, 5]': 3,
    'partition = ["iid", "dirichlet"]\ndirichlet-alpha = [0.1, 1]': 3,
    'strategy = ["fedavg", "gossip"]\nround-timeout = [100, 200]': 2,
}


@pytest.mark.parametrize(("axes", "distinct"), IDLE_AXES.items())
def test_a_key_without_effect_trains_no_run_twice(flower, tmp_path, axes, distinct):
    study, folder = (
        sweep_of(tmp_path, f"[axes]\n{axes}", SMALL | {"num-server-rounds": 2, "fraction-train": 1.0}),
        tmp_path / "study",
    )
    folder.mkdir()
    outcomes = flower.run_all(folder / "runs", {name: config.changes() for name, config in study.runs.items()})
    assert len({bits(finished(outcome).path) for outcome in outcomes.values()}) == len(outcomes) == distinct
    assert len(compare_runs([finished(outcome) for outcome in outcomes.values()]).groups) == distinct


@pytest.mark.slow
def test_a_sweep_with_all_those_keys_ends_with_a_report_and_its_arms_names(tmp_path):
    arms = '[{ name = "Ours", local-rule = "moon" }, { name = "Theirs" }]'
    axes = f'arm = {arms}\nmoon-mu = [1, 5]\nround-timeout = [100, 200]\npartition = ["iid", "dirichlet"]'
    (tmp_path / "sweep.toml").write_text(f'baseline = "theirs"\n[axes]\n{axes}\ndirichlet-alpha = [0.1, 1]')
    done = fedflower("sweep", "sweep.toml", "--out", "study", *as_options(SMALL), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len({bits(run) for run in (tmp_path / "study" / "runs").iterdir()}) == 9
    assert "9 runs, 0 finished" in done.stderr and "differ only in round-timeout" in done.stderr
    assert "Ours, moon-mu 5.0 against Theirs (partition iid)" in (tmp_path / "study" / "report.html").read_text()
