"""What `fedflower.sweep` makes of its arguments. tests/test_docs.py runs the manual's sweep through Flower."""

import numpy as np
import pytest

import fedflower
from fedflower import Config, InputError
from fedflower.experiment.inputs import Inputs
from fedflower.studies import runner
from fedflower.studies.grid import read_sweep
from tests.support.numbered_rows import IMAGES, LABELS, dealt

FILE = """
base = "digits-gossip"
title = "Mine"
baseline = "Plain"
num-clients = 4
[axes]
method = [
    { name = "Plain", topology = "ring" },
    { name = "Own", strategy = "outer_momentum:OuterMomentum", tune = { batch-size = [5, 10] } },
]
seed = [0, 1]
[tune]
learning-rate = [0.01, 0.1]
"""


@pytest.fixture(autouse=True)
def only_planned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "run_sweep", lambda study, *_: study)


@pytest.mark.parametrize("start", ["digits-gossip", Config.parse({"strategy": "gossip"})])
def test_the_arguments_mean_what_a_sweep_file_does(start, tmp_path):
    from outer_momentum import OuterMomentum

    (tmp_path / "sweep.toml").write_text(FILE)
    own = {"name": "Own", "strategy": OuterMomentum, "tune": {"batch_size": (5, np.int64(10))}}
    study = fedflower.sweep(
        start,
        axes={"method": [{"name": "Plain", "topology": "ring"}, own], "seed": np.arange(2)},
        tune={"learning_rate": np.float32([0.01, 0.1])},
        title="Mine",
        baseline="Plain",
        num_clients=4,
        out="study",
    )
    assert study.trials == read_sweep("sweep.toml").trials and len(study.trials) == 6
    assert (study.title, study.baseline, study.searches[1].seeds) == ("Mine", "Plain", (0, 1))
    assert fedflower.sweep("sweep.toml", local_epochs=1, out="study") == read_sweep("sweep.toml", {"local-epochs": 1})


def test_data_and_partitions_can_be_axes():
    data = {"train": (IMAGES[:150], LABELS[:150]), "test": (IMAGES[150:], LABELS[150:])}
    splits = [[[0, 1], [2]], {0: [5], 1: [6, 7], 2: [8]}]
    study = fedflower.sweep(dataset=data, axes={"partition": [*splits, "iid"]}, out="study")
    first, second, _ = (dealt(Inputs.load(config)) for config in study.runs.values())
    assert (first, second) == ([[0, 1], [2]], [[5], [6, 7], [8]])
    with pytest.raises(InputError, match="belongs to one data set"):
        fedflower.sweep(axes={"dataset": [data, "digits"], "partition": splits}, out="study")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "sweep needs axes"), ({"axes": {"seed": 3}}, "seed needs a list"), ({"axes": {"lr": [1]}}, "learning-rate")],
)
def test_a_sweep_without_lists_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        fedflower.sweep(out="study", **arguments)
