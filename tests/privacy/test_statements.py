"""No statement of epsilon is below what a run has spent, however it ended and whichever release began it."""

import json
import shutil

import pytest

from fedflower.base.errors import InputError
from fedflower.privacy.ledger import read_ledger
from fedflower.privacy.statement import statement
from fedflower.report import write_report
from fedflower.runs.reader import load_run
from fedflower.server import budget, roster, run
from tests.support import in_process
from tests.support.opacus_oracle import opacus_epsilon

PRIVATE = {
    "num-clients": 4, "fraction-train": 1.0, "num-server-rounds": 6, "local-epochs": 1, "batch-size": 10,
    "model": "fedflower.models.probe:probe", "partition": "iid", "samples-per-client": 30, "dp-level": "image",
    "dp-epsilon": 3.0, "train-only": "head", "report": False,
}  # fmt: skip
COPIES = PRIVATE | {"samples-per-client": 700, "batch-size": 350, "num-server-rounds": 3, "dirichlet-disjoint": False}


def killed_in_round(number, folder, settings):
    """The folder as a kill would leave it, once that round's first message is out."""

    def copy(message, answer):
        if message.content["config"].get("server-round") == number and not folder.exists():
            shutil.copytree(folder.with_name("whole"), folder)
        return answer(message)

    in_process.run(folder.with_name("whole"), settings, intercept=copy)
    return folder


def edit_privacy(folder, change):
    info = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(info | {"privacy": change(info["privacy"])}))


def reported(folder):
    write_report([folder])
    header, row = (folder / "report" / "privacy.csv").read_text(encoding="utf-8-sig").splitlines()
    return float(row.split(",")[-len(header.split(",")) :][header.split(",").index("epsilon")])


@pytest.mark.parametrize(("level", "count_epsilon"), [("image", 0.15), ("client", 0)])
def test_a_killed_run_states_what_it_has_spent(tmp_path, level, count_epsilon):
    folder = killed_in_round(4, tmp_path / "run", PRIVATE | {"dp-level": level})
    turns = [account.turn for account in read_ledger(folder).values()]
    spent = pytest.approx(count_epsilon + max(opacus_epsilon([(*turn[:2], 4 * turn.steps)]) for turn in turns), 0.01)
    assert json.loads((folder / "run.json").read_text())["privacy"]["epsilon"] == spent

    edit_privacy(folder, lambda stated: stated | {"epsilon": 0.0, "steps": 0})  # as earlier releases left it
    assert (load_run(folder).info["privacy"]["epsilon"], reported(folder)) == (spent, spent)
    (folder / "privacy.json").unlink()
    assert load_run(folder).info["privacy"]["epsilon"] == 3
    with pytest.raises(InputError, match="what the run has spent is unknown"):
        in_process.resume(folder)


@pytest.mark.parametrize("level", ["image", "client"])
def test_a_new_run_that_deals_an_image_twice_is_refused(tmp_path, level):
    with pytest.raises(InputError, match="deals some images up to 2 times"):
        in_process.run(tmp_path, COPIES | {"dp-level": level})
    assert not (tmp_path / "run.json").exists()


def test_a_stored_run_with_copies_and_exact_counts_resumes_and_says_so(tmp_path, monkeypatch):
    with monkeypatch.context() as as_before:
        as_before.setattr(run, "check_copies", lambda *_: None)
        as_before.setattr(roster, "count_epsilon", lambda _: 0.0)
        as_before.setattr(budget, "statement", lambda *given: statement(*given[:3], {}) | {"most_copies": 2})
        folder = killed_in_round(2, tmp_path / "run", COPIES)
    noise = read_ledger(folder)[0].turn.noise_multiplier

    def of_two_copies(rounds):
        return pytest.approx(opacus_epsilon([(noise, 0.5, 2 * rounds)] * 2), 0.02)

    assert (reported(folder), reported(tmp_path / "whole")) == (of_two_copies(2), of_two_copies(3))
    summary = in_process.serve({"resume": str(folder)}, in_process.InProcessGrid())
    resumed = load_run(folder)
    assert [line["images_trained"] for line in resumed.metrics] == [4 * 700] * 2
    assert resumed.info["privacy"]["epsilon"] == resumed.metrics[-1]["epsilon"] == of_two_copies(3)
    assert any("exact number of images" in line and "up to 2 times" in line for line in summary)
