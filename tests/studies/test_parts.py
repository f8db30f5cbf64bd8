"""`fedflower sweep --part`."""

import subprocess

import pytest

from fedflower.base.errors import InputError
from fedflower.runs.reader import load_run
from fedflower.studies.grid import read_sweep
from fedflower.studies.parts import StudyPart
from fedflower.studies.runner import run_part
from tests.support.real_flower import FEDFLOWER, bits, fedflower, results

SWEEP = """
num-clients = 4
samples-per-client = 30
local-epochs = 1
num-server-rounds = 7
eval-every = 3
eval-last = 3
workers = 1
report = false
[axes]
seed = [0, 1]
strategy = ["fedavg", "gossip", "alone"]
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "sweep.toml").write_text(SWEEP)
    return tmp_path / "sweep.toml"


@pytest.mark.parametrize("count", [1, 4, 9])
def test_the_shares_hold_every_run_once(file, count):
    study = read_sweep(file)
    shares = [list(StudyPart.parse(f" {number} / {count}").share_of(study).runs) for number in range(1, count + 1)]
    assert sorted(name for share in shares for name in share) == sorted(study.runs)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize("text", ["0/4", "5/4", "1", "/4", "1/0", "1.0/2"])
def test_a_part_counts_from_1(text):
    with pytest.raises(InputError, match="I from 1 to N"):
        StudyPart.parse(text)


def test_a_part_that_would_overlap_a_live_one_is_refused_and_none_reports_early(file, tmp_path):
    study, folder = read_sweep(file), tmp_path / "study"
    assert run_part(study, folder, StudyPart(8, 9)) == ({}, False)
    for live in (StudyPart(8, 9), StudyPart(1, 2), StudyPart()):
        with live.lock(folder), pytest.raises(InputError, match=f"in use by a live run of {live}"):
            run_part(study, folder, StudyPart(8, 9))


@pytest.mark.slow
def test_two_parts_started_together_give_the_runs_and_the_report_of_one_whole_sweep(file, tmp_path):
    whole, shared = tmp_path / "whole", tmp_path / "shared"
    commands = [[*FEDFLOWER, "sweep", file, "--part", part, "--out", shared] for part in ("1/2", "2/2")]
    parts = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    printed = [part.communicate(timeout=600)[0] for part in parts]
    assert [part.returncode for part in parts] == [0, 0]
    assert sorted("Report:" in text for text in printed) == [False, True]
    assert fedflower("sweep", file, "--out", whole).returncode == 0
    for run in (f"runs/{name}" for name in read_sweep(file).runs):
        assert (bits(shared / run), results(shared / run)) == (bits(whole / run), results(whole / run))
        assert list(load_run(shared / run).curve("test_accuracy")) == [3, 5, 6, 7]
    for name in ("study.json", "report/accuracy.csv", "report/recall.csv", "report/accuracy-by-round.png"):
        assert (shared / name).read_bytes() == (whole / name).read_bytes()
