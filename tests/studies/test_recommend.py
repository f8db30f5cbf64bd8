"""`fedflower recommend`, from site folders to a plan that runs on real devices."""

import json
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from fedflower.base.errors import InputError
from fedflower.config import Config
from fedflower.config.files import read_values
from fedflower.data import load_dataset
from fedflower.runs.reader import load_run
from fedflower.studies.recommend.question import Question
from fedflower.studies.recommend.recommending import recommend, recommend_in
from fedflower.studies.recommend.search import Search, starting_point
from tests.support.live_fleet import LiveFleet
from tests.support.real_flower import bits, fedflower, finished, snapshot

SITES = {"north": {0: 120, 1: 25}, "south": {0: 20, 1: 25, 2: 25}, "west": {2: 25, 3: 25}}
HEADER = "client,upload-mbps,download-mbps,latency-ms,images-per-second\n"
FREE = "server,1000,1000,0,\ndefault,100,100,0,1000\n"


def write_sites(folder, shuffled=False):
    digits = load_dataset(Config()).train
    unused = {label: list(np.flatnonzero(digits.labels == label)) for label in range(4)}
    noise = np.random.default_rng(0)
    for site, counts in SITES.items():
        for label, count in counts.items():
            (place := folder / site / f"digit-{label}").mkdir(parents=True)
            for number in range(count):
                image = (
                    noise.integers(256, size=(8, 8, 3), dtype=np.uint8)
                    if shuffled
                    else digits.images[unused[label].pop()]
                )
                Image.fromarray(image).save(place / f"{number}.png")
    return str(folder)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


def asked(sites, rows=FREE, hours=None, passes=3.0, seeds=2, trials=3, **given):
    with open(links := f"{sites}.csv", "w") as file:
        file.write(HEADER + rows)
    return Question.of({"dataset": sites, "links": links, "batch-size": 5, **given}, hours, passes, seeds, trials)


@pytest.fixture(scope="module")
def answered(flower, sites, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    return folder, recommend_in(flower, asked(sites), folder, quiet=True)


def test_the_answer_holds_the_test_scores_of_the_models_that_validation_chose(answered):
    folder, _ = answered
    stored, names = (json.loads((folder / name).read_text()) for name in ("recommendation.json", "study.json"))
    assert (stored["metric"], stored["baselines"]["majority"]["score"]) == ("balanced_accuracy", 0.25)
    for part, outcome in {
        "Recommended": stored["best"],
        "Alone": stored["baselines"]["alone"],
        "Pooled": stored["baselines"]["pooled"],
    }.items():
        runs = [load_run(folder / "runs" / name) for name, its_part in names["names"].items() if its_part == part]
        assert [run.config.seed for run in runs] == [1, 2]
        assert outcome["score"] == pytest.approx(
            np.mean([run.curve("balanced_accuracy")[run.best_round] for run in runs])
        )
    assert stored["federating_pays"] and stored["answer"][0].startswith("Run FedAvg")
    assert [gain["site"] for gain in stored["sites"]] == list(SITES)
    assert {load_run(trial).config.eval_samples for trial in (folder / "search").iterdir()} == {1}
    page = (folder / "report.html").read_text()
    assert page.index(f"It scores {stored['best']['score']:.1%} balanced") < page.index("<table")
    tables = {name: (folder / "report" / f"{name}.csv").read_text("utf-8-sig") for name in ("sites", "recall", "time")}
    assert "west" in tables["sites"] and "digit-3" in tables["recall"]
    assert tables["time"].splitlines()[1].startswith("Recommended,")


def test_best_toml_is_the_run_that_was_confirmed(flower, answered, tmp_path):
    folder, _ = answered
    names = json.loads((folder / "study.json").read_text())["names"]
    confirmed = next(name for name, part in names.items() if part == "Recommended")
    again = flower.run_all(tmp_path, {"again": read_values(str(folder / "best.toml")) | {"seed": 1, "report": False}})
    assert bits(finished(again["again"]).path) == bits(folder / "runs" / confirmed)


def test_it_goes_on_where_it_stopped_and_refuses_another_question(flower, sites, answered):
    folder, whole = answered
    shutil.rmtree(folder / "runs" / "pooled_seed-2")
    before = snapshot(folder / "search")
    assert recommend_in(flower, asked(sites), folder, quiet=True) == whole
    assert snapshot(folder / "search") == before
    with pytest.raises(InputError, match="another question: it differs in the link speeds"):
        recommend(asked(sites, FREE.replace("100,100", "50,100")), folder)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (FREE, {"compression": "none", "fraction-train": 1.0}),
        ("server,1000,1000,0,\ndefault,0.05,100,0,1000\n", {"compression": "top-k"}),
        (FREE + "north,100,100,0,10\n", {"local-steps": 6}),
    ],
    ids=["free", "thin uplinks", "slow site"],
)
def test_the_links_shape_a_candidate_that_fits_the_hours(sites, rows, expected):
    candidate = starting_point(asked(sites, rows, hours=12 / 3600, passes=10.0))
    assert expected.items() <= candidate.config.to_dict().items()
    assert candidate.seconds <= 12 and candidate.rounds >= 3


@pytest.mark.parametrize(
    ("given", "hours", "cause"),
    [
        ({}, 1.0, "needs the fleet's link speeds"),
        ({}, float("nan"), "above 0"),
        ({"validation-share": 0}, None, "chooses on validation images"),
        ({"strategy": "pooled"}, None, "as a baseline"),
        ({"dataset": "devices"}, None, "needs images here"),
    ],
)
def test_a_question_without_an_answer_is_refused(given, hours, cause):
    with pytest.raises(InputError, match=cause):
        Question.of(given, hours, None, 3, 18)


def test_every_trial_gets_about_a_third_of_its_training(sites):
    class Flat:
        def try_out(self, candidate, rounds, label):
            return SimpleNamespace(candidate=candidate, rounds=rounds, score=0.5, cost=candidate.rounds)

    search = Search(asked(sites, passes=6.0, trials=18), Flat(), lambda text: None)
    search.finalists()
    assert {early.candidate.config.local_epochs for early in search.early.values()} == {1, 2}
    assert all(0.2 <= early.rounds / early.candidate.rounds <= 0.45 for early in search.early.values())


def test_local_work_that_starts_slowly_still_gets_its_full_length(sites):
    class LateBloomer:
        def try_out(self, candidate, rounds, label):
            has_one_epoch = candidate.config.local_epochs == 1 and not candidate.config.local_steps
            score = (0.6 if rounds == candidate.rounds else 0.2) if has_one_epoch else 0.4
            score -= 0.3 * bool(candidate.config.local_steps)
            return SimpleNamespace(candidate=candidate, score=score, cost=candidate.rounds)

    finalists = Search(asked(sites, passes=6.0, trials=18), LateBloomer(), lambda text: None).finalists()
    assert [finalist.score for finalist in finalists] == [0.6, 0.6]


def test_hours_that_no_round_fits_are_refused(sites):
    with pytest.raises(InputError, match="not one round fits"):
        starting_point(asked(sites, hours=1e-7))


@pytest.mark.slow
def test_it_says_when_nothing_learned(flower, tmp_path):
    question = Question.of({"dataset": write_sites(tmp_path / "noise", shuffled=True)}, None, 2.0, 2, 1)
    found = recommend_in(flower, question, tmp_path / "plan", quiet=True)
    assert found.answer[0].startswith("Nothing learned") and not found.federating_pays
    assert "No links were given" in found.answer[2]


@pytest.mark.slow
def test_its_command_runs_on_devices_that_choose_the_best_model_on_their_own_images(sites, answered, tmp_path):
    own = {index: {"dataset": f"{sites}/{name}"} for index, name in enumerate(SITES)}
    with LiveFleet(tmp_path / "fleet", 3, own, names=list(SITES)) as fleet:
        done = fedflower(*shlex.split(answered[1].command)[1:], "--out", tmp_path / "run", env=fleet.env)
    assert done.returncode == 0, done.stderr
    run = load_run(tmp_path / "run")
    curve = run.curve("validation_capped_balanced_accuracy")
    assert run.best_round == max(curve, key=curve.get) and (run.path / "best.safetensors").is_file()
    assert run.curve("balanced_accuracy")[run.best_round] > 0.5
    assert len(json.loads((run.path / "scores.json").read_text())["best"]["sites"]) == 3
