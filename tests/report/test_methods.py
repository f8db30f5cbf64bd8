"""Methods' names and colours, baselines, and the clients that stand out."""

import json

import numpy as np
import pytest

from fedflower.base.errors import InputError
from fedflower.report import write_report
from fedflower.report.comparison import compare_runs
from fedflower.report.facets import facets_of
from fedflower.report.outliers import outliers_of
from fedflower.report.tables import settings_table
from fedflower.runs.reader import load_run
from tests.support.made_up_runs import write_run

RING, ALL = {"strategy": "gossip", "topology": "ring"}, {"clients_per_round": 16}


def seeds(folder, finals, **settings):
    return [write_run(folder.with_name(f"{folder.name}-{n}"), [f], seed=n, **settings) for n, f in enumerate(finals)]


def test_methods_carry_their_usual_names_and_a_table_has_their_tuning(tmp_path):
    methods = {
        "DFedAvg ring": RING,
        "DFedAvgM ring": RING | {"momentum": 0.9, "learning_rate": 0.03},
        "DFedSAM ring": RING | {"local_rule": "sam"},
        "D-PSGD ring": RING | {"local_steps": 1},
        "DFedAvg ring + top-k": RING | {"compression": "top-k"},
        "K-GT ring": RING | {"strategy": "gradient-tracking"},
        "FedAvg": ALL,
        "FedProx": ALL | {"local_rule": "fedprox"},
        "FedAdam + MOON + trimmed mean": ALL
        | {"server_optimizer": "adam", "local_rule": "moon", "aggregator": "trimmed-mean"},
        "SCAFFOLD": ALL | {"strategy": "scaffold"},
    }
    groups = compare_runs([write_run(tmp_path / name, **settings) for name, settings in methods.items()]).groups
    assert [group.label for group in groups] == [group.runs[0].path.name for group in groups]
    table = settings_table(groups)
    assert {row[0]: row[table.header.index("learning-rate")] for row in table.rows}["DFedAvgM ring"] == "0.03"


def test_a_method_has_one_colour_and_shares_a_panel_with_the_plain_one(tmp_path):
    methods = [RING, RING | {"topology": "grid"}, *({"clients_per_round": count} for count in (3, 5))]
    methods += [{"clients_per_round": 3, "local_rule": rule} for rule in ("fedprox", "moon")]
    runs = [
        write_run(tmp_path / f"{index}-{alpha}", dirichlet_alpha=alpha, **method)
        for index, method in enumerate(methods)
        for alpha in (0.1, 1.0)
    ]
    facets = facets_of(compare_runs(runs))
    used = {(str(line.group.method), line.colour) for facet in facets for line in facet.lines}
    assert len(used) == len({colour for _, colour in used}) == len(methods)
    for facet in facets:
        shown = {(str(line.group.method), line.group.config.dirichlet_alpha) for line in facet.lines}
        assert all(("FedAvg-3", alpha) in shown for method, alpha in shown if method in ("FedProx-3", "MOON-3"))
        assert len({(line.colour, line.dashes) for line in facet.lines}) == len(facet.lines)


def test_any_arm_can_be_the_baseline_and_unequal_bytes_are_noted_on_either_side(tmp_path):
    runs = [
        *seeds(tmp_path / "prox", [0.5, 0.6], local_rule="fedprox", **ALL),
        *seeds(tmp_path / "scaffold", [0.7, 0.802], strategy="scaffold", metrics={"bytes_total": 64_000}, **ALL),
        *seeds(tmp_path / "int8", [0.3, 0.398], compression="int8", metrics={"bytes_total": 8000}, **ALL),
    ]
    comparison = compare_runs(runs, " fedprox")
    # Student's t for one degree of freedom and a risk of 2.5% is 25.45, and the standard error is 0.1 points.
    assert sorted(comparison.verdicts) == [
        "Against FedProx, 1 is ahead, 1 is behind.",
        "FedAvg + int8 against FedProx: FedProx is ahead by 20.1 points (55.0% against 34.9%; interval 17.6 to 22.6).",
        "SCAFFOLD against FedProx: SCAFFOLD is ahead by 20.1 points (75.1% against 55.0%; interval 17.6 to 22.6).",
    ]
    assert sorted(comparison.notes) == [
        "FedProx moves 4.0 times the bytes of FedAvg + int8.",
        "SCAFFOLD moves 2.0 times the bytes of FedProx.",
    ]
    with pytest.raises(InputError, match=r"'FedPox' is none of the finished settings: .*FedProx"):
        compare_runs(runs, "FedPox")


def test_runs_that_learned_nothing_get_no_verdict(tmp_path):
    guessing = {"metrics": {"majority_accuracy": 0.76}}
    runs = [*seeds(tmp_path / "a", [0.76] * 2, **RING, **guessing)]
    runs += seeds(tmp_path / "b", [0.76] * 2, clients_per_round=3, **guessing)
    comparison = compare_runs(runs)
    assert all("no verdict" in text and "commonest class" in text for text in comparison.verdicts)
    assert (len(comparison.verdicts), comparison.notes[0][:10]) == (2, "Every run:")


def test_a_named_arm_stays_text_and_figures_come_as_vector_pdf(tmp_path):
    name = "=Ours <b>$x^$ & co"
    write_run(tmp_path / "runs" / "a", local_rule="moon")
    write_run(tmp_path / "runs" / "b")
    (tmp_path / "study.json").write_text(json.dumps({"names": {"a": name, "b": "Theirs"}, "baseline": "Theirs"}))
    assert "=Ours &lt;b&gt;$x^$ &amp; co against Theirs" in write_report([tmp_path]).read_text()
    assert f"'{name}" in (tmp_path / "report" / "accuracy.csv").read_text()
    pdf = (tmp_path / "report" / "accuracy-by-round.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf and b"/Subtype /Image" not in pdf


def test_a_long_update_names_a_site_unless_its_size_explains_it(tmp_path):
    lengths = np.random.default_rng(0).uniform(0.9, 1.1, 8) * [1, 1, 10, 1, 1, 10, 1, 1]
    signals = {"clients": list(range(8)), "images": [50] * 5 + [900, 50, 50], "update_length": lengths.tolist()}
    names = {"client_names": [*"ab", "north", *"defgh"]}
    run = write_run(tmp_path / "run", [0.5] * 7, metrics={"client_signals": signals}, info=names, num_clients=8)
    ((outlier),) = outliers_of(run)
    assert (outlier.client, outlier.certainty, outlier.turns_beyond, outlier.turns) == (2, "very likely", 6, 6)
    assert f"{lengths[2] / np.median(lengths):.1f} times as long" in outlier.reason
    assert "Client north stood out" in compare_runs([load_run(run.path)]).notes[0]


def study(folder, runs, baseline=""):
    """`runs` has pairs of an arm's name and settings."""
    names = {str(index): name for index, (name, _) in enumerate(runs) if name}
    stored = [write_run(folder / "runs" / str(index), **settings) for index, (_, settings) in enumerate(runs)]
    (folder / "study.json").write_text(json.dumps({"names": names, "baseline": baseline}))
    return compare_runs(stored)


def test_a_verdict_never_crosses_tasks(tmp_path):
    skews = [("Central", ALL), ("", RING), ("", RING | {"dirichlet_alpha": 1.0})]
    (duel,) = study(tmp_path / "a", skews, "Central").duels
    assert (duel.baseline.label, duel.rival.config.dirichlet_alpha) == ("Central, dirichlet-alpha 0.1", 0.1)
    steps = [(name, mode | {"local_steps": n}) for name, mode in skews[:2] for n in (0, 1, 5)]
    duels = study(tmp_path / "b", steps, "Central").duels
    assert [(duel.rival.config.local_steps, duel.baseline.config.local_steps) for duel in duels] == [
        (0, 0),
        (1, 1),
        (5, 5),
    ]


def test_names_on_an_axis_of_tasks_leave_the_methods_their_names(tmp_path):
    runs = [(name, mode | {"dirichlet_alpha": a}) for name, a in [("skewed", 0.1), ("mild", 1)] for mode in (RING, ALL)]
    labels = [group.label for group in study(tmp_path, runs).groups]
    assert labels == ["DFedAvg ring, skewed", "FedAvg, skewed", "DFedAvg ring, mild", "FedAvg, mild"]
