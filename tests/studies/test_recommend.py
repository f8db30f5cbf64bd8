"""`fedflower recommend` where it trains: the search, its limits, and what it confirms."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.torch import save_file

from fedflower.base.errors import InputError
from fedflower.config.files import read_values
from fedflower.models import weights
from fedflower.runs.reader import load_run
from fedflower.studies.recommend.backbones import BACKBONES
from fedflower.studies.recommend.choosing import Chooser
from fedflower.studies.recommend.family import Family
from fedflower.studies.recommend.question import Question
from fedflower.studies.recommend.recommending import recommend
from fedflower.studies.recommend.search import Search, starting_point
from fedflower.studies.recommend.simulated import Simulation
from tests.support import ROOT, plugins
from tests.support.images import write_images
from tests.support.real_flower import bits, finished, snapshot
from tests.support.recommending import answer, device_configs, write_sites

PACS = ROOT.parent / "shared" / "data" / "pacs" / "pacs.parquet"
SITES = {"north": {0: 120, 1: 25}, "south": {0: 20, 1: 25, 2: 25}, "west": {2: 25, 3: 25}}
HEADER = "client,upload-mbps,download-mbps,latency-ms,images-per-second\n"
FREE = "server,1000,1000,0,\ndefault,100,100,0,1000\n"


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"), SITES)


def asked(sites, rows=FREE, hours=None, passes=3.0, seeds=2, trials=3, **given):
    with open(links := f"{sites}.csv", "w") as file:
        file.write(HEADER + rows)
    given = {"dataset": sites, "links": links, "batch-size": 5, **given}
    return Question.of(given, hours=hours, passes=passes, seeds=seeds, trials=trials)


def family(question):
    return Family.of(question, Simulation(ROOT / "unused"), {})


def through(flower, question, folder):
    return recommend(question, Simulation(folder, quiet=True, session=flower))


@pytest.fixture(scope="module")
def answered(flower, sites, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    return folder, through(flower, asked(sites), folder)


def runs_of(folder, part):
    names = json.loads((folder / "runs" / "study.json").read_text())["names"]
    return [load_run(folder / "runs" / name) for name, its_part in names.items() if its_part == part]


def test_the_answer_holds_the_test_scores_of_the_models_that_validation_chose(answered):
    folder, _ = answered
    stored = json.loads((folder / "recommendation.json").read_text())
    assert (stored["metric"], stored["baselines"]["majority"]["score"]) == ("balanced_accuracy", 0.25)
    for part, outcome in {"Recommended": stored["best"], "Pooled": stored["baselines"]["pooled"]}.items():
        assert [run.config.seed for run in runs_of(folder, part)] == [1, 2]
        scores = [run.curve("balanced_accuracy")[run.best_round] for run in runs_of(folder, part)]
        assert outcome["score"] == pytest.approx(np.mean(scores))
    for client, name in enumerate(SITES):
        own = [run.scores("best").sites[client].balanced_accuracy for run in runs_of(folder, "Recommended")]
        assert stored["site_scores"][name]["federated"] == pytest.approx(np.mean(own))
        assert stored["site_scores"][name]["alone"] > 0.85
    # Nobody else has a 3, which is half of west's classes.
    assert stored["site_scores"]["west"]["unseen"] <= 0.5 < stored["site_scores"]["north"]["unseen"]
    assert stored["pays"] == "unclear" and [gain["site"] for gain in stored["sites"]] == list(SITES)
    assert {load_run(trial.parent).config.eval_samples for trial in folder.glob("search/*/run.json")} == {1}
    page = (folder / "report.html").read_text()
    assert (
        page.index(f"at {stored['best']['score']:.1%} balanced") < page.index("<table") < page.index("stability theory")
    )
    assert "digit-3" in (folder / "runs" / "report.html").read_text()


def test_best_toml_is_the_run_that_was_confirmed(flower, answered, tmp_path):
    folder, found = answered
    again = flower.run_all(tmp_path, {"again": read_values(str(folder / "best.toml")) | {"seed": 1, "report": False}})
    assert bits(finished(again["again"]).path) == bits(load_run(found.trained_model).path)


def test_it_goes_on_where_it_stopped_and_refuses_another_question(flower, sites, answered):
    folder, whole = answered
    shutil.rmtree(folder / "runs" / "pooled_seed-2")
    before = snapshot(folder / "search")
    assert through(flower, asked(sites), folder) == whole
    assert snapshot(folder / "search") == before
    with pytest.raises(InputError, match="another question: it differs in the link speeds"):
        through(flower, asked(sites, FREE.replace("100,100", "50,100")), folder)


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
    candidate = starting_point(family(asked(sites, rows, hours=12 / 3600, passes=10.0)))
    assert expected.items() <= candidate.config.to_dict().items()
    assert candidate.seconds <= 12 and candidate.rounds >= 3


@pytest.mark.parametrize(
    ("given", "limits", "cause"),
    [
        ({}, {"hours": float("nan")}, "above 0"),
        ({"validation-share": 0}, {}, "chooses on validation images"),
        ({"strategy": "pooled"}, {}, "only a baseline"),
        ({"dataset": "devices"}, {}, "Add --superlink"),
        ({"dataset": "digits"}, {"superlink": "fleet"}, "each device reads its own folder"),
        ({"dp-level": "image"}, {"superlink": "fleet"}, "No noise protects"),
        ({"num-clients": 1}, {}, "only one site"),
        ({}, {"hours": 1e-4}, "does not fit in --hours"),
    ],
)
def test_a_question_without_an_answer_is_refused(tmp_path, given, limits, cause):
    with pytest.raises(InputError, match=cause):
        answer(tmp_path / "plan", given, **limits)
    assert not (tmp_path / "plan").exists()


def test_every_trial_gets_about_a_third_of_its_training(sites):
    class Flat:
        def try_out(self, candidate, rounds, label):
            return SimpleNamespace(candidate=candidate, rounds=rounds, score=0.5, cost=candidate.rounds)

    search = Search(family(asked(sites, passes=6.0)), Flat(), 18)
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

    finalists = Search(family(asked(sites, passes=6.0)), LateBloomer(), 18).finalists()
    assert [finalist.score for finalist in finalists] == [0.6, 0.6]


def test_hours_that_no_round_fits_are_refused(sites):
    with pytest.raises(InputError, match="not one round fits"):
        starting_point(family(asked(sites, hours=1e-7)))


def test_without_weights_it_says_so_and_goes_on_with_cnn(tmp_path, monkeypatch):
    def refuse(architecture, name):
        raise InputError(f"Cannot download {name}.")

    monkeypatch.setattr(weights, "_pretrained", refuse)
    for site in "ab":
        write_images(tmp_path / "photos" / site, {"cat": 10 + (site == "a"), "dog": 10}, 32 + (site == "a"))
    chooser = Chooser(Question.of({"dataset": str(tmp_path / "photos")}), Simulation(tmp_path / "plan"))
    assert chooser.first.config.model == "cnn" and "trains cnn from nothing" in chooser.notes[-1]
    assert all(model in " ".join(chooser.notes) for model in BACKBONES)


@pytest.fixture
def narrow_backbone(tmp_path):
    """Its features are so poor that training on must gain."""
    import torch

    with torch.random.fork_rng():
        torch.manual_seed(0)
        state = plugins.wide_features(4).state_dict()
    state["4.weight"][2:] *= 1e-4
    state["4.bias"][:] = 0.3
    save_file(state, file := tmp_path / "weights.safetensors")
    return {"model": "tests.support.plugins:wide_features", "init-weights": str(file), "normalization": "half"}


@pytest.mark.slow
def test_it_trains_on_from_the_head_where_validation_shows_a_gain(sites, narrow_backbone, tmp_path):
    given = {"dataset": sites, "learning-rate": 1e-3, **narrow_backbone}
    found = answer(tmp_path / "plan", given, passes=4.0, seeds=1, trials=2)
    head, lora, whole = found.trials[:3]
    assert "ridge head" in head.name and "LoRA" in lora.name and whole.validation_score > head.validation_score
    assert found.best.settings["head-start"] == "ridge" and found.finalists[1].name == head.name
    own = load_run(found.trained_model).scores("best").sites
    assert [row.federated for row in found.sites] == pytest.approx([each.balanced_accuracy for each in own.values()])


@pytest.mark.slow
def test_a_private_plan_is_compared_with_sites_that_need_no_noise(sites, narrow_backbone, tmp_path):
    given = {"dataset": sites, "dp-level": "image", "dp-epsilon": 0.5, "strategy": "ridge", **narrow_backbone}
    found = answer(tmp_path / "plan", given, seeds=2)
    assert len(found.best.scores) == 2 and found.mean_of_sites.gain < 0 and found.mean_of_sites.unseen is None
    assert "does not cover this search" in " ".join(found.answer)


@pytest.mark.slow
def test_trials_on_devices_are_real_rounds_within_the_hours(sites, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedflower.server.survey.describing.MOST_FILLER_BYTES", 2**18)
    grid, given = {"devices": device_configs(sites, SITES)}, {"image-size": 8, "batch-size": 5}
    found = answer(tmp_path / "plan", given, grid, hours=0.25, passes=3.0, seeds=1)
    assert 1 < len(found.trials) <= 3 and "pooled" not in found.baselines
    assert found.site_scores["west"]["unseen"] <= 0.5 < found.site_scores["west"]["alone"]
    assert (load_run(found.trained_model).path / "best.safetensors").is_relative_to(tmp_path / "runs")
    with pytest.raises(InputError, match="does not fit in --hours"):
        answer(tmp_path / "hurried", given, grid, hours=0.05)


@pytest.mark.slow
def test_it_says_when_nothing_learned(tmp_path):
    given = {"dataset": write_sites(tmp_path / "noise", SITES, noise=True), "strategy": "ridge"}
    found = answer(tmp_path / "plan", given)
    assert found.answer[1].startswith("Nothing has clearly learned") and found.pays != "yes"
    assert "No links were given" in " ".join(found.answer)


@pytest.mark.slow
@pytest.mark.skipif(not PACS.exists(), reason="PACS is not on this machine")
def test_photos_get_the_best_of_the_real_backbones(flower, tmp_path):
    table = pq.read_table(PACS).to_pandas()
    few = table[table.label.isin(["dog", "house"]) & table.site.isin(sorted(set(table.site))[:2])]
    few.groupby(["site", "label"]).head(12).to_parquet(file := tmp_path / "photos.parquet", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedflower.studies.recommend.choosing._USUAL_SECONDS", 0)
        patch.setattr(Chooser, "_from_scratch", lambda self: pytest.skip("the backbones' weights cannot be had"))
        found = through(flower, Question.of({"dataset": str(file), "batch-size": 2}), tmp_path / "plan")
    assert "Fine-tuning was not tried" in " ".join(found.answer)
    assert [trial.settings["model"] for trial in found.trials] == list(BACKBONES) and found.best.score > 0.8
