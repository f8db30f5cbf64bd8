"""Paired verdicts, seeds that diverge, and one number everywhere."""

import csv
import json
import shutil
import subprocess
import tracemalloc

import numpy as np
import pytest
from scipy import stats

from fedflower.report import trends, write_report
from fedflower.report.comparison import compare_runs
from fedflower.report.paired import paired_interval
from fedflower.report.results import accuracy_table
from fedflower.runs.reader import load_run
from fedflower.studies.stored import load_study
from tests.support.made_up_runs import write_run

DIVERGED = {"status": "stopped", "error": "Only 0 of 3 clients answered.\nTraining diverged. Try a new run."}
RULES = ("plain", "fedprox", "moon")


def arms(folder, *scores):
    """A run per rule and seed. A score of None is a seed that diverged after a good first round."""
    return [
        write_run(
            folder / f"{rule}-{seed}", [0.9] if score is None else [0.2, score], local_rule=rule, seed=seed,
            num_server_rounds=2, clients_per_round=16, info=DIVERGED if score is None else {},
        )
        for rule, own in zip(RULES, scores, strict=False)
        for seed, score in enumerate(own)
    ]  # fmt: skip


def test_an_arm_that_wins_every_seed_is_ahead_although_the_ranges_overlap(tmp_path):
    baseline, rival = [0.40, 0.55, 0.70], [0.56, 0.65, 0.79]
    (duel,) = compare_runs(arms(tmp_path, baseline, rival), "FedAvg").duels
    expected = stats.ttest_rel(rival, baseline).confidence_interval(0.95)
    assert (duel.finding, duel.difference.low, duel.difference.high) == ("ahead", *map(pytest.approx, expected))


def test_arms_that_meet_one_baseline_share_the_risk(tmp_path):
    baseline, rival = [0.40, 0.55, 0.70], [0.56, 0.65, 0.79]
    duel, _ = compare_runs(arms(tmp_path, baseline, rival, [0.1, 0.2, 0.3]), "FedAvg").duels
    expected = stats.ttest_rel(rival, baseline).confidence_interval(0.975)
    assert (duel.finding, duel.difference.low, duel.difference.high) == ("unclear", *map(pytest.approx, expected))


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize(("rivals", "noise"), [(1, 0.02), (4, 0.02), (1, 0.003)])
def test_equal_arms_name_a_winner_in_at_most_about_one_study_of_twenty(seeds, rivals, noise):
    """Scores are counts of 360 test images. With little noise, the seeds' differences are often equal."""
    rng, studies = np.random.default_rng([seeds, rivals]), 2000
    scores = 0.7 + rng.normal(0, 0.05, (studies, 1, seeds)) + rng.normal(0, noise, (studies, rivals + 1, seeds))
    scores = np.rint(360 * scores) / 360
    found = [[paired_interval((own - base).tolist(), rivals, 1 / 360) for own in others] for base, *others in scores]
    share = np.mean([any(each.low > 0 or each.high < 0 for each in study) for study in found])
    assert (0.025 if noise > 0.01 and seeds > 2 else 0) <= share <= 0.06


def test_a_seed_that_one_side_lacks_is_no_pair(tmp_path):
    (duel,) = compare_runs(arms(tmp_path, [0.5, 0.6, 0.1], [0.7, 0.802]), "FedAvg").duels
    assert "by 20.1 points (75.1% against 55.0% on the 2 seeds that both have" in duel.sentence


@pytest.mark.parametrize(("rival", "mean"), [([0.83, 0.85, None], 0.7267), ([None] * 3, 0.5)])
def test_a_diverged_seed_counts_as_a_guess(tmp_path, rival, mean):
    comparison = compare_runs(arms(tmp_path, [0.70, 0.72, 0.71], rival), "FedAvg")
    (duel,), table = comparison.duels, accuracy_table(comparison)
    assert duel.finding != "ahead" and f"FedProx diverged on {rival.count(None)} of 3 seeds" in duel.sentence
    assert duel.difference.mean == pytest.approx(mean - 0.71, abs=1e-4)
    assert rf"FedProx & 3 & {rival.count(None)} & {100 * mean:.2f} $\pm$" in table.for_reading().to_latex()


@pytest.fixture(scope="module")
def validated(tmp_path_factory):
    """Validation chooses round 1, whose test score is 20 points above the last model's. One seed of MOON diverges."""
    folder = tmp_path_factory.mktemp("validated")
    for rule, level in zip(RULES, (0.6, 0.7, 0.8), strict=True):
        for seed, offset in enumerate((-0.01 * level, 0, 0.01 * level)):
            write_run(
                folder / f"runs/{rule}-{seed}", [level + offset, level - 0.2], local_rule=rule, seed=seed,
                validation_share=0.1, info=DIVERGED if (rule, seed) == ("moon", 1) else {},
                metrics={"best_round": 1, "validation_accuracy": 1.2 - level, "my_metric": 7},
            )  # fmt: skip
    names = {
        f"{rule}-{seed}": name for rule, name in zip(RULES, ("A", "B_1 & 5%", "C"), strict=True) for seed in range(3)
    }
    (folder / "study.json").write_text(json.dumps({"names": names, "baseline": "A"}))
    write_report([folder])
    return folder


def test_tables_figure_verdict_and_data_frame_give_the_chosen_model(validated, monkeypatch):
    study, expected = load_study(validated), [0.6, 0.7, 0.7]
    with open(validated / "report/accuracy.csv") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == list(study.table())
    assert [float(row["score_mean"]) for row in rows] == study.table().score_mean.tolist() == pytest.approx(expected)
    assert "(70.0% against 60.0%" in study.verdicts[0] and "70.00 ± 0.70" in study.summary()
    monkeypatch.setattr(trends.Chart, "of", lambda title, caption, all_axes: all_axes)
    (axes,) = trends.final_accuracy_chart(compare_runs(list(study.runs.values())).groups, "test_accuracy")
    assert [line.get_xdata()[0] for line in axes.lines if line.get_marker() == "|"] == pytest.approx(expected)
    assert study.validation().validation_accuracy_mean.tolist()[:2] == pytest.approx([0.6, 0.5])
    assert study.rounds().groupby("setting").my_metric.sum().tolist() == [7 * 2 * 3] * 3


def test_every_column_of_scores_says_which_images_it_is_from(validated):
    headers = [file.read_text().splitlines()[3] for file in validated.glob("report/*.tex")]
    scores = [
        heading for header in headers for heading in header.split(" & ") if r"\%" in heading and "[" not in heading
    ]
    assert len(scores) > 8 and all("test" in each.lower() or "Validation" in each for each in scores)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
def test_the_latex_compiles(validated, tmp_path):
    tables = "\n\n".join(file.read_text() for file in validated.glob("report/*.tex"))
    source = r"\documentclass{article}\usepackage{booktabs}\begin{document}" + f"\n{tables}" + r"\end{document}"
    (tmp_path / "paper.tex").write_text(source)
    subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], cwd=tmp_path, check=True)


def test_a_comparison_keeps_nothing_of_each_client(tmp_path):
    signals = {"client_signals": {"clients": list(range(1000)), "images": [1000] * 1000}}
    folders = [write_run(tmp_path / str(seed), [0.5] * 20, seed=seed, metrics=signals).path for seed in range(6)]
    runs = list(map(load_run, folders))
    compare_runs(runs[:2])
    tracemalloc.start()
    comparison = compare_runs(runs)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(comparison.groups[0].runs) == 6 and kept < (folders[0] / "metrics.jsonl").stat().st_size
